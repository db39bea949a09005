<?xml version="1.0" encoding="UTF-8"?>
<!-- SPDX-License-Identifier: GPL-2.0-or-later -->
<!-- The build script writes a copy for each track. -->
<params name="feint" type="param">
  <section name="Header">
    <attstr name="name" val="feint"/>
  </section>
  <section name="Tracks">
    <section name="1">
      <attstr name="name" val="@TRACK@"/>
      <attstr name="category" val="@CATEGORY@"/>
    </section>
  </section>
  <section name="Races">
    <section name="1">
      <attstr name="name" val="Episodes"/>
    </section>
  </section>
  <section name="Episodes">
    <attstr name="type" val="race"/>
  </section>
  <section name="Drivers">
    <section name="1">
      <attstr name="module" val="feint"/>
      <attnum name="idx" val="0"/>
    </section>
  </section>
</params>
