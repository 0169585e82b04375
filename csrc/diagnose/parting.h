/* Finds the call at which the members of a group parted: from there on, their calls came from
 * different sites, and never rejoined.
 *
 * Members may rightly call from different sites, as a root does in a branch of its own. And after a
 * stray call in a loop, they may meet at the same site again, a step apart. So the members' calls
 * are aligned as two versions of a text would be, and they have parted where the cheapest alignment
 * leaves the diagonal for good. */
#ifndef OST_DIAGNOSE_PARTING_H
#define OST_DIAGNOSE_PARTING_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint64_t site;      /* a hash that is equal on all ranks; 0 if the site is unknown */
    uint64_t signature; /* equal for calls that agree */
} ost_call_key;

/* One member's calls in a row, oldest first. */
typedef struct {
    uint64_t first; /* the number of the first, from 1 */
    size_t count;
    const ost_call_key *calls;
} ost_call_series;

typedef struct {
    uint64_t number;
    bool may_be_earlier; /* they may have been apart before the calls that are known */
} ost_parting;

/* Gives the earliest parting between two members. False if there is none, or memory is short. It
 * reads the last 1,024 calls that two members have both made, and takes some milliseconds at most
 * for each of up to 16 distinct series. */
bool ost_parting_find(const ost_call_series *members, size_t size, ost_parting *parting);

#endif
