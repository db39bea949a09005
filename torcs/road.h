// SPDX-License-Identifier: GPL-2.0-or-later
// The road: its outline for the range finders, and its surfaces.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include <robottools.h>
#include <track.h>

struct Point {
    double x, y;
    Point operator-(Point other) const { return {x - other.x, y - other.y}; }
};

inline double cross(Point a, Point b) { return a.x * b.y - a.y * b.x; }

// The place `metres` into a segment. TORCS measures the way into a turn as an angle.
inline tTrkLocPos placeIn(tTrackSeg *segment, float metres, float toRight) {
    tTrkLocPos place = {};
    place.seg = segment;
    place.toStart = segment->type == TR_STR ? metres : metres / segment->radius;
    place.toRight = toRight;
    return place;
}

inline Point pointAt(tTrkLocPos place) {
    tdble x, y;
    RtTrackLocal2Global(&place, &x, &y, TR_TORIGHT);
    return {x, y};
}

// A track holds its last segment, and the list is a ring.
inline std::vector<tTrackSeg *> segmentsOf(const tTrack *track) {
    std::vector<tTrackSeg *> segments = {track->seg->next};
    while (segments.back() != track->seg) segments.push_back(segments.back()->next);
    return segments;
}

// The road cut into four-sided cells by gates from edge to edge. A ray walks from cell to cell, so it never
// sees another stretch that passes over or under this one.
class Outline {
public:
    static constexpr double REACH = 200;

    explicit Outline(const tTrack *track) {
        for (tTrackSeg *segment : segmentsOf(track)) {
            int cuts = segment->type == TR_STR ? 1 : std::ceil(segment->length / CHORD);
            for (int cut = 0; cut < cuts; cut++) {
                float metres = segment->length * cut / cuts;
                gates.push_back({segment->lgfromstart + metres, pointAt(placeIn(segment, metres, 0)),
                                 pointAt(placeIn(segment, metres, segment->width))});
            }
        }
    }

    // The cell that holds `origin`, which is about `distance` from the start line.
    size_t cellAt(Point origin, float distance) const {
        auto isBefore = [](float value, const Gate &gate) { return value < gate.distance; };
        size_t cell = std::upper_bound(gates.begin() + 1, gates.end(), distance, isBefore) - gates.begin() - 1;
        if (!gates[cell].isBehind(origin)) return previous(cell);
        return gates[next(cell)].isBehind(origin) ? next(cell) : cell;
    }

    // How far a ray runs before it leaves the road.
    double range(size_t cell, Point origin, double angle) const {
        const Point ray = {std::cos(angle), std::sin(angle)};
        for (size_t walked = 0; walked < gates.size(); walked++) {
            const Gate &near = gates[cell], &far = gates[next(cell)];
            const Point corners[] = {near.right, far.right, far.left, near.left, near.right};
            // Going round anticlockwise, the way out is the side that crosses from the ray's right to its left.
            auto isLeft = [&](int corner) { return cross(ray, corners[corner] - origin) > 0; };
            int side = 0;
            while (side < 4 && (isLeft(side) || !isLeft(side + 1))) side++;
            if (side == 4) return 0;  // between a turn's edge and its chord
            Point along = corners[side + 1] - corners[side];
            double length = cross(corners[side] - origin, along) / cross(ray, along);
            if (side % 2 == 0 || length >= REACH) return std::clamp(length, 0.0, REACH);
            cell = side == 1 ? next(cell) : previous(cell);
        }
        return REACH;
    }

private:
    static constexpr float CHORD = 1;  // metres; about a centimetre from the arc in a hairpin

    struct Gate {
        float distance;
        Point right, left;
        bool isBehind(Point point) const { return cross(point - right, left - right) >= 0; }
    };
    std::vector<Gate> gates;

    size_t next(size_t cell) const { return cell + 1 == gates.size() ? 0 : cell + 1; }
    size_t previous(size_t cell) const { return (cell ? cell : gates.size()) - 1; }
};

// A track has several surfaces. Its friction and roughness are their means along the road.
class Surfaces {
public:
    float friction, roughness;  // as the track's file has them

    explicit Surfaces(const tTrack *track) {
        double frictionSum = 0, roughnessSum = 0;
        for (const tTrackSeg *segment : segmentsOf(track)) {
            frictionSum += segment->surface->kFriction * segment->length;
            roughnessSum += segment->surface->kRoughness * segment->length;
        }
        friction = frictionSum / track->length;
        roughness = roughnessSum / track->length;
        for (tTrackSurface *surface = track->surfaces; surface; surface = surface->next)
            all.push_back({surface, *surface});
    }

    // Every surface changes in proportion. On a perfectly smooth road the bumps are added instead.
    void set(float newFriction, float newRoughness) {
        for (auto &[surface, nominal] : all) {
            surface->kFriction = nominal.kFriction * (newFriction / friction);
            surface->kRoughness =
                roughness ? nominal.kRoughness * (newRoughness / roughness) : nominal.kRoughness + newRoughness;
        }
    }

private:
    std::vector<std::pair<tTrackSurface *, tTrackSurface>> all;
};
