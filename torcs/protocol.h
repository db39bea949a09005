// SPDX-License-Identifier: GPL-2.0-or-later
// What travels through the pipes: fixed records of native 32-bit floats, in SI units.
// The other end is src/feint/agents/environments/torcs/simulator.py.
#pragma once

constexpr float PROTOCOL = 1;  // raise it on both ends when a record changes
constexpr int REQUESTS = 0, REPLIES = 3;  // descriptors; TORCS itself prints on 1 and 2
constexpr int RAYS = 19;

struct Physics {
    float friction, roughness, mass;
};

// Sent once, when the track is loaded.
struct Greeting {
    float protocol, lapLength;
    Physics nominal;
};

struct Start {
    float distance;  // along the centre line
    float position;  // -1 at the right edge, 1 at the left
    Physics physics;
};

struct Controls {
    float steering;  // -1 is full right lock
    float pedal;     // -1 is full brake, 1 full throttle
};

constexpr float START = 0, DRIVE = 1;

struct Request {
    float kind;
    union {
        Start start;
        Controls controls;
    };
};

// The reply to every request.
struct Reading {
    float distance, hitBarrier;
    float edge, position, heading, speed, sideSpeed, yawRate, wheelSpin, engineSpeed;
    float ranges[RAYS];
};
