/* What verify.h compares of a lane on a device, and keeps of it after its link has closed. Both
 * functions need the communicator's lock. */
#ifndef OST_COMM_LANE_SUMMARY_H
#define OST_COMM_LANE_SUMMARY_H

#include "comm/link.h"

/* One member's calls in one lane. It holds no pointers, so it can be sent. */
typedef struct {
    uint64_t key; /* see ost_comparison_key */
    uint64_t count;
    uint64_t due; /* those that every member must have made by now */
    ost_digest total;
    int32_t size, rank;
    uint32_t is_closed;
    uint32_t is_idle; /* no other thread is likely to add a call */
} ost_lane_summary;

/* The job frees those that are left at its end. */
struct ost_closed_lane {
    ost_closed_lane *next;
    ost_lane_summary summary;
    ost_excerpt excerpt;
    uint64_t group;
    char members[128];
};

/* For a lane that has a history. With `only_blocking`, calls that returned a task are not due. */
ost_lane_summary ost_lane_summarise(const ost_lane *lane, bool only_blocking);

/* Adds the lanes of a link that is closing to the job's `closed_lanes`. Unless the close
 * `is_orderly`, the members may rightly have stopped at different calls. */
void ost_link_keep_summaries(const ost_link *link, bool is_orderly);

#endif
