// SPDX-License-Identifier: GPL-2.0-or-later
// A TORCS robot that takes its orders from a pipe.
//
// Once TORCS has loaded the track and the car, the robot keeps control and steps the physics engine itself.
// So one process serves any number of episodes, all steps are equally long, and no race rule ends a slow lap.

#include <unistd.h>

#include <robot.h>

#include "car.h"

extern tRmInfo *ReInfo;  // the race engine's state

namespace {

// Records are shorter than PIPE_BUF, so each arrives whole. Anything else means that the other end is gone.
template <typename Record> void send(const Record &record) {
    if (write(REPLIES, &record, sizeof record) != sizeof record) _exit(0);
}

Request receive() {
    Request request;
    if (read(REQUESTS, &request, sizeof request) != sizeof request) _exit(0);
    return request;
}

void serve(int, tCarElt *element, tSituation *) {
    Car car(element, ReInfo);
    send(Greeting{PROTOCOL, ReInfo->track->length, car.nominal()});
    while (true) {
        Request request = receive();
        if (request.kind == START) car.start(request.start);
        else car.drive(request.controls);
        send(car.read());
    }
}

void keepStockSetup(int, tTrack *, void *, void **setup, tSituation *) { *setup = nullptr; }

int attach(int index, void *interface) {
    auto *robot = static_cast<tRobotItf *>(interface);
    robot->index = index;
    robot->rbNewTrack = keepStockSetup;
    robot->rbNewRace = serve;
    return 0;
}

}  // namespace

// TORCS calls the function that is named after the library.
extern "C" int feint(tModInfo *info) {
    info->name = strdup("feint");
    info->desc = strdup("Driven through pipes");
    info->fctInit = attach;
    info->gfId = ROB_IDENT;
    info->index = 0;
    return 0;
}
