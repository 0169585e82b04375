/* The stack of a rank's program, which the rank puts in its record when it is asked to. A thread,
 * "ost-stack", sleeps until then. */
#ifndef OST_RECORD_STACK_H
#define OST_RECORD_STACK_H

#include <pthread.h>

#include "base/bell.h"
#include "base/error.h"
#include "base/seqlock.h"

enum { OST_STACK_FRAMES = 40, OST_STACK_TEXT_BYTES = 640 };

typedef struct {
    uint32_t line;
    bool is_users;
    char function[59];
    char path[192]; /* only its end, if it is longer */
} ost_stack_frame;

typedef struct {
    int64_t taken_at;
    int32_t depth;
    ost_stack_frame frames[OST_STACK_FRAMES]; /* innermost first */
} ost_stack;

/* The part of a record that holds the stack. Any rank may write `asked_at` and ring the bell. */
typedef struct {
    ost_bell bell;
    _Atomic bool is_served;
    _Atomic int64_t asked_at; /* of the oldest request that has no answer yet, or 0 */
    _Atomic int64_t answered_at;
    OST_SEQLOCKED(ost_stack) stack;
} ost_stack_slot;

/* Fills in the frames of a zeroed stack. It may block for as long as the program holds the GIL. */
typedef void (*ost_stack_taker)(ost_stack *stack);

/* Zeroed, it is not running. */
typedef struct {
    ost_stack_slot *slot;
    ost_stack_taker take;
    pthread_t thread;
} ost_stack_server;

OST_CHECKED ost_status ost_stack_server_start(ost_stack_server *server, ost_stack_slot *slot,
                                              ost_stack_taker take, ost_error *error);
/* Waits for the thread, so the caller must not hold the GIL. Harmless if it is not running. */
void ost_stack_server_stop(ost_stack_server *server);

/* Asks for a stack, unless one has been taken after the time `since`. Returns whether it is worth
 * waiting for the answer, which it is for half a second at most. */
bool ost_stack_ask(ost_stack_slot *slot, int64_t since);
/* Asks for a new stack, and waits for that long. */
void ost_stack_await(ost_stack_slot *slot);

/* False unless a stack has been taken in the last few seconds. */
bool ost_stack_read(const ost_stack_slot *slot, ost_stack *stack);
/* Whether the rank has been asked, and has not answered in time. */
bool ost_stack_is_overdue(const ost_stack_slot *slot);

/* Appends "data.py:8 in load, from train.py:20 in main". A long stack is cut to its innermost
 * frame, the user's frames, and those that the user's frames called. */
void ost_stack_describe(const ost_stack *stack, char *text, size_t capacity);

#endif
