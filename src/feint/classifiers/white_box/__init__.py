"""The white-box reference: APGD on the inputs that held against the black-box search."""
