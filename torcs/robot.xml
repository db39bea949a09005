<?xml version="1.0" encoding="UTF-8"?>
<!-- SPDX-License-Identifier: GPL-2.0-or-later -->
<params name="feint" type="robotdef">
  <section name="Robots">
    <section name="index">
      <section name="0">
        <attstr name="name" val="feint"/>
        <attstr name="car name" val="car1-trb1"/>
        <!-- Lower levels give a sliding tyre extra grip. -->
        <attstr name="skill level" val="pro"/>
      </section>
    </section>
  </section>
</params>
