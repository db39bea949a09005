"""APGD, the white-box attack of Croce and Hein (2020; 2021 for L1)."""
