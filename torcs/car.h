// SPDX-License-Identifier: GPL-2.0-or-later
// The car: placing it, driving it with TORCS's physics engine, and reading its sensors.
#pragma once

#include <car.h>
#include <raceman.h>

#include "protocol.h"
#include "road.h"

class Car {
public:
    Car(tCarElt *car, tRmInfo *race)
        : car(car), unused(*car), race(race), outline(race->track), surfaces(race->track),
          mass(GfParmGetNum(car->_carHandle, SECT_CAR, PRM_MASS, nullptr, 0)) {
        race->s->_raceState = RM_RACE_RUNNING;
        race->s->_maxDammage = 0;  // no limit: the car is never towed away
    }

    Physics nominal() const { return {surfaces.friction, surfaces.roughness, mass}; }

    // The physics engine is set up afresh, so nothing of the last episode remains.
    void start(const Start &start) {
        tSimItf &physics = race->_reSimItf;
        physics.shutdown();
        *car = unused;
        surfaces.set(start.physics.friction, start.physics.roughness);
        // Written after the race has checked the car, so its category's limits do not apply.
        GfParmSetNum(car->_carHandle, SECT_CAR, PRM_MASS, nullptr, start.physics.mass);
        place(start.distance, start.position);
        physics.init(1, race->track, /* fuel use */ 0, /* damage */ 1);
        physics.config(car, race);
        run({0, -1}, /* gear */ 0, SETTLING_TICKS);
        car->priv.collision = 0;
    }

    void drive(const Controls &controls) { run(controls, gear(), STEP_TICKS); }

    Reading read() const {
        tTrkLocPos place = car->_trkPos;
        Reading reading = {};
        reading.distance = RtGetDistFromStart2(&place);
        // The engine reports a wall as it does another car.
        reading.hitBarrier = (car->priv.collision & (SEM_COLLISION_XYSCENE | SEM_COLLISION_CAR)) != 0;
        reading.edge = std::max(0.0f, std::min(place.toLeft, place.toRight));
        reading.position = 2 * place.toMiddle / place.seg->width;
        reading.heading = std::remainder(car->_yaw - RtTrackSideTgAngleL(&place), 2 * M_PI);
        reading.speed = car->_speed_x;
        reading.sideSpeed = car->_speed_y;
        reading.yawRate = car->_yaw_rate;
        reading.wheelSpin = (rimSpeed(REAR_RGT) + rimSpeed(REAR_LFT)) / 2 - car->_speed_x;
        reading.engineSpeed = car->_enginerpm;  // in rad/s, despite its name
        if (reading.edge > 0) {
            Point origin = {car->_pos_X, car->_pos_Y};
            size_t cell = outline.cellAt(origin, reading.distance);
            for (int ray = 0; ray < RAYS; ray++)
                reading.ranges[ray] = outline.range(cell, origin, car->_yaw + DEGREES[ray] * M_PI / 180);
        }
        return reading;
    }

private:
    static constexpr int STEP_TICKS = 50, SETTLING_TICKS = 500;  // of 2 ms; TORCS also lets cars settle for 1 s
    static constexpr float DROP = 0.3;                           // metres, as on TORCS's starting grid
    static constexpr double DEGREES[RAYS] = {-90, -60, -40, -25, -15, -10, -6, -3, -1, 0,
                                             1,   3,   6,   10,  15,  25,  40, 60, 90};

    tCarElt *car;
    const tCarElt unused;
    tRmInfo *race;
    Outline outline;
    Surfaces surfaces;
    float mass;

    void place(float distance, float position) {
        tTrackSeg *segment = race->track->seg;
        while (distance < segment->lgfromstart) segment = segment->prev;
        car->_trkPos = placeIn(segment, distance - segment->lgfromstart, (1 + position) / 2 * segment->width);
        Point point = pointAt(car->_trkPos);
        car->_pos_X = point.x;
        car->_pos_Y = point.y;
        car->_pos_Z = RtTrackHeightL(&car->_trkPos) + DROP;
        car->_yaw = std::remainder(RtTrackSideTgAngleL(&car->_trkPos), 2 * M_PI);
    }

    void run(const Controls &controls, int gear, int ticks) {
        for (int tick = 0; tick < ticks; tick++) {
            // Set at every tick, as the engine overwrites the throttle while it changes gear.
            car->ctrl.steer = controls.steering;
            car->ctrl.accelCmd = std::max(0.0f, controls.pedal);
            car->ctrl.brakeCmd = std::max(0.0f, -controls.pedal);
            car->ctrl.gear = gear;
            race->_reSimItf.update(race->s, RCM_MAX_DT_SIMU, /* telemetry */ -1);
        }
    }

    float rimSpeed(int wheel) const { return car->_wheelSpinVel(wheel) * car->_wheelRadius(wheel); }

    // An automatic gearbox. It goes by road speed, so that spinning wheels do not make it shift.
    int gear() const {
        auto topSpeed = [&](int gear) {
            return car->_enginerpmRedLine / car->_gearRatio[gear + car->_gearOffset] * car->_wheelRadius(REAR_RGT);
        };
        int gear = std::max(1, car->_gear), highest = car->_gearNb - 1;
        if (gear < highest && car->_speed_x > 0.9f * topSpeed(gear)) return gear + 1;
        return gear > 1 && car->_speed_x < 0.75f * topSpeed(gear - 1) ? gear - 1 : gear;
    }
};
