// Which threads of a block are waiting, for what, and which of them may go on.
//
// Nothing is released until every thread has either stopped or exited. So a thread that is not waiting has
// exited, and the values of one meeting have all been read before the next one overwrites them.
#pragma once

#include <gpuflow/abi.h>

namespace gpuflow::host {

enum Reason { at_barrier, at_lanes, at_warps, at_convergence, at_yield, reasons };

inline unsigned lowest(unsigned lanes) { return __builtin_ctz(lanes); }

class Waits {
  public:
    Votes votes;
    uint64_t values[most_threads];
    unsigned partners[most_threads];

    void reset(unsigned threads) {
        warp_count = (threads + warp_lanes - 1) / warp_lanes;
        for (unsigned warp = 0; warp < warp_count; ++warp) warps[warp] = {};
        ready_begin = ready_end = waiting = 0;
        ballot = {};
    }

    bool empty() const { return waiting == 0; }
    bool any_ready() const { return ready_begin < ready_end; }

    unsigned take_ready() {
        --waiting;
        return ready[ready_begin++];
    }

    // Threads meet when they wait for the same reason with the same key: a mask, a tile size or a place.
    void add(unsigned rank, Reason reason, uint64_t key, uint64_t value) {
        warps[rank / warp_lanes].lanes[reason] |= 1u << rank % warp_lanes;
        ++waiting;
        if (reason == at_barrier) {
            ballot.yes += value;
            ++ballot.voters;
        } else {
            keys[rank] = key;
            offers[rank] = value;
        }
    }

    // False means deadlock.
    bool release() {
        ready_begin = ready_end = 0;
        if (ballot.voters == waiting) {
            votes = ballot;
            ballot = {};
            for (unsigned warp = 0; warp < warp_count; ++warp)
                wake(warp, at_barrier, warps[warp].lanes[at_barrier]);
            return true;
        }
        for (unsigned warp = 0; warp < warp_count; ++warp) {
            if (!release_lanes(warp)) release_convergence(warp);
            wake(warp, at_yield, warps[warp].lanes[at_yield]);
        }
        if (!any_ready()) release_tiles();
        return any_ready();
    }

    struct Deadlock {
        unsigned rank, absent_rank;
        Reason reason, absent_reason;
        uint64_t key, absent_key;
    };

    // A thread that is stuck, and one that it waits for in vain.
    Deadlock deadlock() const {
        unsigned rank = 0;
        while (reason_of(rank) != at_lanes && reason_of(rank) != at_warps) ++rank;
        const Reason reason = reason_of(rank);
        const unsigned span = reason == at_lanes ? warp_lanes : keys[rank];
        unsigned other = rank / span * span;
        for (;; ++other) {
            const bool expected = reason == at_warps || (keys[rank] >> other % warp_lanes & 1);
            const bool present = reason_of(other) == reason && keys[other] == keys[rank];
            if (expected && !present && reason_of(other) != reasons) break;
        }
        return {rank, other, reason, reason_of(other), keys[rank], keys[other]};
    }

  private:
    static constexpr unsigned patience = 64;

    struct Warp {
        unsigned lanes[reasons];
        unsigned rounds_held;

        unsigned alive() const {
            unsigned all = 0;
            for (unsigned some : lanes) all |= some;
            return all;
        }
    };

    Warp warps[most_threads / warp_lanes];
    unsigned warp_count, waiting, ready_begin, ready_end;
    Votes ballot;
    uint16_t ready[most_threads];
    uint64_t keys[most_threads], offers[most_threads];

    Reason reason_of(unsigned rank) const {
        int reason = 0;
        while (reason < reasons && !(warps[rank / warp_lanes].lanes[reason] >> rank % warp_lanes & 1))
            ++reason;
        return Reason(reason);
    }

    unsigned with_key(unsigned warp, Reason reason, uint64_t key) const {
        unsigned found = 0;
        for (unsigned rest = warps[warp].lanes[reason]; rest; rest &= rest - 1)
            if (keys[warp * warp_lanes + lowest(rest)] == key) found |= rest & -rest;
        return found;
    }

    void wake(unsigned warp, Reason reason, unsigned lanes) {
        warps[warp].lanes[reason] &= ~lanes;
        for (unsigned rest = lanes; rest; rest &= rest - 1) {
            const unsigned rank = warp * warp_lanes + lowest(rest);
            ready[ready_end++] = rank;
            if (reason == at_barrier) continue;
            values[rank] = offers[rank];
            partners[rank] = lanes;
        }
    }

    bool release_lanes(unsigned warp) {
        const unsigned alive = warps[warp].alive(), before = ready_end;
        for (unsigned rest = warps[warp].lanes[at_lanes]; rest;) {
            const uint64_t mask = keys[warp * warp_lanes + lowest(rest)];
            const unsigned present = with_key(warp, at_lanes, mask);
            if (!(mask & alive & ~present)) wake(warp, at_lanes, present);
            rest &= ~present;
        }
        return ready_end != before;
    }

    // The earliest place goes first, which lets lanes that took a branch catch up with those that skipped it.
    void release_convergence(unsigned warp) {
        if (!warps[warp].lanes[at_convergence]) return;
        // A lane that has yielded is probably on its way here, but may be waiting for one that is.
        if (warps[warp].lanes[at_yield] && ++warps[warp].rounds_held < patience) return;
        warps[warp].rounds_held = 0;
        uint64_t earliest = UINT64_MAX;
        for (unsigned rest = warps[warp].lanes[at_convergence]; rest; rest &= rest - 1)
            if (const uint64_t key = keys[warp * warp_lanes + lowest(rest)]; key < earliest) earliest = key;
        wake(warp, at_convergence, with_key(warp, at_convergence, earliest));
    }

    void release_tiles() {
        for (unsigned warp = 0; warp < warp_count; ++warp) {
            if (!warps[warp].lanes[at_warps]) continue;
            const unsigned size = keys[warp * warp_lanes + lowest(warps[warp].lanes[at_warps])];
            const unsigned span = size / warp_lanes, first = warp / span * span;
            const unsigned end = first + span < warp_count ? first + span : warp_count;
            bool complete = true;
            for (unsigned part = first; part < end; ++part)
                complete &= with_key(part, at_warps, size) == warps[part].alive();
            if (!complete) continue;
            for (unsigned rank = first * warp_lanes; rank < (first + span) * warp_lanes; ++rank)
                values[rank] = 0;
            for (unsigned part = first; part < end; ++part) wake(part, at_warps, warps[part].lanes[at_warps]);
        }
    }
};

}  // namespace gpuflow::host
