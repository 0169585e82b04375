/* Finds out by letters which members an overdue call is waiting for. Their offices answer, so it
 * does not matter what the members themselves are doing. */
#ifndef OST_CORE_REMOTE_ROLL_CALL_H
#define OST_CORE_REMOTE_ROLL_CALL_H

#include "core/remote/gathering.h"

typedef enum { OST_SILENT, OST_BEHIND, OST_PRESENT } ost_attendance;

/* Zeroed, none is under way. Not thread-safe. */
typedef struct {
    int64_t ends_at;
    uint64_t subject;
    int32_t answers;
    bool is_urgent;
    uint8_t *attendance;   /* of each member; NULL until the questions have gone */
    ost_excerpt *excerpts; /* likewise, empty for those who sent none; NULL if none did */
} ost_roll_call;

typedef struct {
    const ost_gathering *among;
    const ost_presence *presence;
    bool lane; /* the members' lane in which call `number` is awaited */
    uint64_t number;
    int64_t due_at;
    bool is_urgent; /* this member asks at once, whatever the others do */
} ost_overdue_call;

/* Call it until it returns true; `attendance` is then final, or NULL if memory was short. */
bool ost_roll_call_advance(ost_roll_call *roll, const ost_overdue_call *call, int64_t now);

void ost_roll_call_free(ost_roll_call *roll);

#endif
