/* Statuses, and the error record that goes with a failure.
 *
 * A fallible function returns an ost_status and takes a caller-owned ost_error last, which it
 * writes only on failure. Whoever detects the failure words the message; callers pass it up. */
#ifndef OST_BASE_ERROR_H
#define OST_BASE_ERROR_H

#include <stddef.h>
#include <stdint.h>

#define OST_CHECKED __attribute__((warn_unused_result))
#define OST_PRINTF(string, first) __attribute__((format(printf, string, first)))
#define OST_LENGTH(array) (sizeof(array) / sizeof((array)[0]))

typedef enum {
    OST_OK,
    OST_ERR_MEMORY,
    OST_ERR_VALUE,       /* an argument was refused; nothing was sent */
    OST_ERR_STRATEGY,    /* a bad layout, strategy or name */
    OST_ERR_BACKEND,     /* a library or the system is missing or failed */
    OST_ERR_MISMATCH,    /* members made different calls */
    OST_ERR_PEER_LOST,   /* a member died or left */
    OST_ERR_TIMEOUT,     /* a member did not come */
    OST_ERR_INTERRUPTED, /* this rank gave up on an operation */
} ost_status;

enum { OST_MESSAGE_BYTES = 2816, OST_MAX_CULPRITS = 1024 };

/* Holds no pointers, so it can be copied and placed in shared memory. */
typedef struct {
    ost_status status;
    int32_t is_late;    /* it concerns calls on a device that may have finished long ago */
    uint64_t unhandled; /* in a failed communicator's error: its handle in unhandled.h; else 0 */
    uint64_t late_call; /* the number of the collective on a device that differed, or 0 */
    int32_t names_call; /* the message says in which call the failure began */
    int32_t culprit_count;
    int32_t culprits[OST_MAX_CULPRITS]; /* global ranks */
    char message[OST_MESSAGE_BYTES];
} ost_error;

/* Starts a record with no culprits. Use it through ost_fail. */
void ost_error_set(ost_error *error, ost_status status, const char *format, ...) OST_PRINTF(3, 4);

/* Fills `error` and evaluates to `status`. A macro, so that analysers see the result. */
#define ost_fail(error, status, ...) (ost_error_set((error), (status), __VA_ARGS__), (status))
#define ost_fail_memory(error) ost_fail((error), OST_ERR_MEMORY, "out of memory")

/* These extend a record. What does not fit is cut. */
void ost_error_append(ost_error *error, const char *format, ...) OST_PRINTF(2, 3);
void ost_error_prepend(ost_error *error, const char *format, ...) OST_PRINTF(2, 3);
void ost_error_blame(ost_error *error, int32_t rank);
/* Puts the culprits in order, each once. */
void ost_error_sort_culprits(ost_error *error);
/* Appends the culprits as text: "rank 3" or "ranks 1, 3". */
void ost_error_append_culprits(ost_error *error);

/* Appends to the string in `text`, a buffer of `capacity` bytes. What does not fit is cut. */
void ost_text_append(char *text, size_t capacity, const char *format, ...) OST_PRINTF(3, 4);

#define OST_TRY(call)                         \
    do {                                      \
        const ost_status try_status = (call); \
        if (try_status != OST_OK)             \
            return try_status;                \
    } while (0)

#endif
