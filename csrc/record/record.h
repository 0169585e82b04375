/* The flight record: what a rank has done and is waiting for, in memory that its node-local peers
 * can read.
 *
 * They can read it while the rank sleeps, is stopped or is dead. Only the rank itself writes,
 * except where a field says otherwise. A record holds no pointers, and zeroed it is empty. */
#ifndef OST_RECORD_RECORD_H
#define OST_RECORD_RECORD_H

#include "base/seqlock.h"
#include "base/ticks.h"
#include "layout/ranks.h"
#include "op/call.h"
#include "record/site.h"
#include "record/stack.h"

enum {
    OST_RECORDED_CALLS = 1024,
    OST_LISTED_LINKS = 256,
    OST_LISTED_RANKS = 64,
    OST_STALLS = 16,
    OST_BLOCKED_THREADS = 8,
    OST_FINGERPRINTS = 16,
    OST_LABEL_BYTES = 80,
    OST_LAYOUT_TEXT_BYTES = 160,
};

typedef struct {
    uint64_t job;
    int32_t rank, size, pid;
    ost_moment joined_at;
    char host[72];
} ost_identity;

/* The flags of a recorded call. The rest of that word is the low bits of its link's tag. */
enum { OST_RECORDED_RECEIVE = 1, OST_RECORDED_CHECK = 2, OST_RECORDED_FAILED = 4 };
enum { OST_RECORDED_FLAG_BITS = 8 };

/* One cache line. */
typedef struct {
    _Atomic uint64_t ordinal; /* counts the rank's calls, from 1; 0 while the rest is written */
    _Atomic int64_t began_at, ended_at; /* in ticks */
    _Atomic uint64_t number;            /* in its lane */
    _Atomic uint32_t link;              /* its slot's serial */
    _Atomic uint32_t flags;
    _Atomic uint64_t call[sizeof(ost_call) / sizeof(uint64_t)];
} ost_call_entry;

typedef struct {
    int64_t began_at, ended_at; /* in ticks; the latter is 0 while it is pending */
    uint64_t number;
    uint32_t link, flags;
    ost_call call;
    ost_site site;
} ost_recorded_call;

typedef struct {
    uint32_t serial; /* its place in the list, plus a multiple of OST_LISTED_LINKS */
    bool pairwise, on_device;
    uint64_t tag, epoch; /* with a lane and a number, they name a call on every member */
    /* The members are ranks[0] + i * step, or if the step is 0, the first few of them are listed.
     */
    int32_t size, step, ranks[16];
    char label[OST_LABEL_BYTES];
} ost_link_description;

typedef struct {
    _Atomic uint64_t calls[2]; /* posted in each lane */
    OST_SEQLOCKED(ost_link_description) description;
} ost_link_slot;

/* The end of the wait chain that starts at one or more ranks. It can be sent to other hosts. */
typedef struct {
    int32_t culprit_count, culprits[OST_LISTED_RANKS];
    uint32_t is_unfinished; /* it ends at an inter-node group, whose members are being probed */
    uint32_t is_cycle, is_leaving; /* the latter if its rank was leaving the job */
    uint32_t has_details;          /* the description says more than "rank 3" */
    /* 1 plus each rank at which the chain left a host, the earliest first; then zeros. */
    uint32_t crossings[OST_LISTED_RANKS];
    char description[1536]; /* "rank 2, which waits on 'tp' for rank 3, which ..." */
    uint64_t strategy;      /* of the chain's first rank: the one built last, or 0 */
    uint64_t strategy_span;
    char strategy_text[OST_LAYOUT_TEXT_BYTES];
} ost_root_cause;

/* A stall: a call that has made no progress for a while. */
typedef struct {
    int64_t since;
    uint64_t tag, number, strategy;
    ost_site site;
    bool peer_lane; /* where the members post their side of it */
    bool pairwise, on_device, overlaps, is_ordered;
    bool needs_everyone; /* it cannot finish before every member has posted */
    bool from_any;       /* a receive that any one of `absent` could finish; it has no tag */
    bool spans_hosts;
    bool is_attended; /* as its communicator is, so no other wait keeps a member away */
    bool all_posted;  /* so `absent` lists the members that the backend waits for */
    int32_t size;
    int32_t present; /* members on this host that have posted it */
    uint64_t latest; /* the most calls that any of those has made in all */
    int32_t absent_count, absent[OST_LISTED_RANKS]; /* on this host, as of the last look */
    char group[OST_LABEL_BYTES], call[96];
    ost_root_cause root_cause; /* through the members on other hosts, if they have been asked */
} ost_stall;

typedef struct {
    _Atomic bool is_taken;
    _Atomic int64_t looked_at; /* when its rank last polled it; 0 while the slot is not in use */
    /* Written by the rank that detects a deadlock: its own rank, then the `since` of the stall. */
    _Atomic int32_t detected_by;
    _Atomic int64_t deadlocked_since;
    _Atomic int64_t suspected_since; /* likewise, by the rank that reports a suspected one */
    OST_SEQLOCKED(ost_stall) stall;
} ost_stall_slot;

/* When and where a communicator failed. */
typedef struct {
    int64_t at;
    char label[OST_LABEL_BYTES]; /* the group's name in that call */
    uint64_t number;             /* of the call in its lane; 0 if the failure was in no call */
    ost_call call;
} ost_failure_site;

typedef struct {
    ost_failure_site site;
    uint64_t communicator; /* equal on its members */
    ost_error error;
} ost_recorded_failure;

typedef struct {
    uint64_t hash;  /* equal if the groups are */
    uint64_t names; /* of the axes, in any order */
    uint64_t span;  /* equal if the ranks are, in any order */
    char text[OST_LAYOUT_TEXT_BYTES];
} ost_fingerprint;

/* The strategy that the rank built last, and the rank's position in it. */
typedef struct {
    ost_fingerprint fingerprint;
    int32_t own_cell, axis_count, degrees[OST_MAX_AXES];
    char names[OST_MAX_AXES][32];
    ost_ranks cells; /* of size 0 unless they are strided */
} ost_strategy_position;

typedef struct ost_record {
    _Alignas(128) ost_call_entry ring[OST_RECORDED_CALLS];
    _Atomic ost_site sites[OST_RECORDED_CALLS]; /* part of each entry, which has no room for it */
    _Atomic uint64_t posted;
    /* 1 plus `posted` at the time of a failure, until a later call succeeds; then 0. */
    _Atomic uint64_t unrecovered_failure;
    _Atomic uint64_t failure_raised; /* the communicator whose failure was raised last */

    _Alignas(128) OST_SEQLOCKED(ost_identity) identity;
    _Atomic bool is_terminated; /* it has had a SIGTERM, and lives on only to write its file */
    _Atomic uint32_t links_listed, links_unlisted;
    _Atomic uint64_t open_tags[OST_LISTED_LINKS];
    ost_link_slot links[OST_LISTED_LINKS]; /* the first is shared by all that find no room */

    _Atomic int32_t threads; /* that could make a call, as last counted */
    /* For each thread in a long wait: OST_THREAD_BLOCKED, and a bit for each stall that the thread
     * waits for. */
    _Atomic uint32_t blocked_threads[OST_BLOCKED_THREADS];
    _Atomic int64_t asked_at; /* by any rank whose wait chain leaves the host here */
    ost_stall_slot stalls[OST_STALLS];

    OST_SEQLOCKED(ost_recorded_failure) failure; /* the first since a call succeeded */
    OST_SEQLOCKED(ost_error) deadlock;

    /* The times of its last regroup(), which is still running if it ended before it began. */
    _Atomic int64_t regrouping_began, regrouping_ended;
    OST_SEQLOCKED(ost_error) regrouping;

    _Atomic int32_t fingerprint_count; /* beyond OST_FINGERPRINTS they are only counted */
    ost_fingerprint fingerprints[OST_FINGERPRINTS];
    OST_SEQLOCKED(ost_strategy_position) place;

    ost_stack_slot stack;
    _Alignas(64) ost_lines lines; /* of its sites */
} ost_record;

enum { OST_THREAD_BLOCKED = 1U << OST_STALLS };

void ost_record_open(ost_record *record, uint64_t job, int32_t rank, int32_t size);

/* Gives the description its serial. The slot is valid until it is unregistered. */
ost_link_slot *ost_record_register_link(ost_record *record, ost_link_description *description);
void ost_record_unregister_link(ost_record *record, const ost_link_slot *slot);

/* Keeps the failure, unless the rank has not recovered from an earlier one or is being
 * terminated. */
void ost_record_failure(ost_record *record, const ost_recorded_failure *failure);

/* Reading, by any rank. */

/* For the ticks in this record. */
ost_tick_scale ost_record_scale(const ost_record *record);

/* False only if it is certain that the rank has not made call `number` in that lane of an open
 * link. Number 0 asks whether it has the link. */
bool ost_record_has_posted(const ost_record *record, uint64_t tag, bool lane, uint64_t number);

/* These are false once the call or the link's slot has been overwritten. */
bool ost_record_read_call(const ost_record *record, uint64_t ordinal, ost_recorded_call *call);
bool ost_record_read_link(const ost_record *record, uint32_t serial, ost_link_description *link);

/* The serial of that link, open or closed; or 0 if the record does not list it. */
uint32_t ost_record_find_link(const ost_record *record, uint64_t tag, uint64_t epoch);

/* False unless the record has a recent stack, and its rank has posted no call since. */
bool ost_record_read_stack(const ost_record *record, ost_stack *stack);

/* The tick at which the rank posted that call, if it is one of its last few; else 0. */
int64_t ost_record_find_arrival(const ost_record *record, uint64_t tag, bool lane, uint64_t number);

/* False unless the slot holds a stall that its rank has polled lately. */
bool ost_record_read_stall(const ost_record *record, int32_t slot, int64_t now, ost_stall *stall);

#endif
