/* Unhandled failures: those that came after their calls had returned, and that the program has not
 * dealt with yet. They refuse saves and set the exit status. Any thread may call, with a
 * communicator's lock held or not. */
#ifndef OST_COMM_UNHANDLED_H
#define OST_COMM_UNHANDLED_H

#include <stdbool.h>

#include "base/error.h"

typedef struct {
    uint64_t group; /* its id */
    bool fails_exit, refuses_saves;
    /* Later work on a device may have read its outputs, so raising it once is not enough. */
    bool taints_device;
    bool was_printed;
} ost_unhandled_kind;

/* Returns a handle that is never 0. */
uint64_t ost_unhandled_add(const ost_error *failure, ost_unhandled_kind kind);

/* A call on its group has raised it. */
void ost_unhandled_note_raised(uint64_t handle);

/* The program connects a group. That clears the failures that it has already raised, if they are of
 * that group or, with `on_device`, are marked `taints_device`. */
void ost_unhandled_note_connection(uint64_t group, bool on_device);

/* Ends all, or only those that the program was told of. */
void ost_unhandled_clear(bool only_raised);

/* Fails with the oldest, which then counts as raised but does not end. */
OST_CHECKED ost_status ost_unhandled_check(bool for_save, ost_error *error);

/* Whether the process must exit with a failure. It passes `report` those not yet printed. */
bool ost_unhandled_fails_exit(void (*report)(const ost_error *failure));

#endif
