/* The inside of the stand-in NCCL.
 *
 * The ranks of a communicator are joined pairwise by Unix sockets. Each communicator has a thread
 * that connects them and then files whatever arrives. A group's operations on it are one piece of
 * work on the driver's streams, which posts its messages and waits for its peers'. */
#ifndef STANDIN_NCCL_LIBRARY_H
#define STANDIN_NCCL_LIBRARY_H

#include "../standin.h"

#include <sys/types.h>

#pragma GCC visibility push(default)
#include <nccl.h>
#pragma GCC visibility pop

/* The version to play. */
#ifndef STANDIN_NCCL_VERSION
#define STANDIN_NCCL_VERSION NCCL_VERSION_CODE
#endif
#define SINCE(minor) (STANDIN_NCCL_VERSION >= NCCL_VERSION(2, minor, 0))
#define HAS_REVOKE (STANDIN_NCCL_VERSION >= 22807 && NCCL_VERSION_CODE >= 22807)

enum { MAX_RANKS = 128 };

typedef enum {
    SEND,
    RECV,
    ALL_REDUCE,
    BROADCAST,
    REDUCE,
    ALL_GATHER,
    REDUCE_SCATTER,
    ALL_TO_ALL,
    GATHER,
    SCATTER,
} op_kind;

#define TRANSFER_BITS (1U << (unsigned)SEND | 1U << (unsigned)RECV)

/* Each changes NCCL's choice of algorithm. The last is that the group has a collective already. */
enum { PREMULTIPLIED = 1, REGISTERED = 2, GROUPED = 4 };

typedef struct registration registration;

/* What all ranks of an operation must agree on. */
typedef struct {
    op_kind kind;
    ncclDataType_t type;
    ncclRedOp_t reduction;
    int root;
    size_t count;
    unsigned traits;
} signature;

/* CONNECTED follows a HANDSHAKE for transfers, once all of its group's have been answered. */
typedef enum { HANDSHAKE, CONNECTED, RECEIPT, TRANSFER, COLLECTIVE } message_kind;

typedef struct {
    message_kind kind;
    unsigned flags; /* a handshake's op kinds, as bits; otherwise whether it was captured */
    signature call;
    size_t size;
} header;

typedef struct message {
    struct message *next;
    header head;
    char bytes[];
} message;

typedef struct {
    message *first, *last;
    uint64_t claimed, taken; /* operations take messages in the order of their claims */
} inbox;

typedef struct {
    int socket;
    pthread_mutex_t writing;
    bool same_host, closed;
    unsigned offered, accepted;             /* op kinds in our handshakes, and in the peer's */
    unsigned first_offered, first_accepted; /* the sends and receives in the first that had any */
    unsigned confirmed, peer_confirmed;     /* op kinds in CONNECTED messages */
    uint64_t sent, receipts;
    inbox transfers, collectives;
} peer_link;

typedef struct communicator {
    ncclComm_t handle;
    ncclUniqueId id;
    uint64_t ids; /* a hash of any further ids */
    int rank, size, device;
    bool blocking;
    bool connecting, finalized, closing, aborted, revoked;
    ncclResult_t error;

    /* A non-blocking call stays in progress until a poll has seen it end. */
    bool in_progress, polled;
    struct batch *deferred;
    pid_t caller; /* the thread that holds that call's state, or 0 */

    const void *grouped_by; /* the thread whose group has operations on it */
    int users;              /* calls that may be waiting on it */
    int batches;            /* open, queued or captured */
    int graphs;             /* of those, the captured */
    standin_order order;
    pthread_t thread;
    int wake; /* an eventfd, written to stop the thread */
    peer_link *links;
} communicator;

typedef struct {
    communicator *comm;
    signature call;
    int peer;
    CUstream stream;
    standin_range input, output;
    uint64_t sequence;
    uint64_t scalar; /* if it is PREMULTIPLIED */
    const registration *registered;
    bool has_begun, done, stuck, is_spoilt;
} operation;

typedef struct batch {
    standin_work work;
    STANDIN_LIST(operation) operations;
    STANDIN_LIST(communicator *) comms;
    bool is_captured;
} batch;

/* Signalled whenever something that a call or a kernel waits for may have happened. */
extern pthread_cond_t progress;

static inline void await_progress(void)
{
    pthread_cond_wait(&progress, &standin_mutex);
}

/* errors.c. Both set the last error; breaking a rule is also a violation. */
void error_note(bool violation, const char *format, ...) __attribute__((format(printf, 2, 3)));
#define fail(result, ...) (error_note(false, __VA_ARGS__), (result))
#define refuse(result, ...) (error_note(true, __VA_ARGS__), (result))
ncclResult_t library_enter(const char *call);

/* config.c */
ncclResult_t config_read(const ncclConfig_t *given, bool *blocking);

/* bootstrap.c */
ncclResult_t bootstrap_claim_id(const ncclUniqueId *id);
ncclResult_t bootstrap_claim_further_ids(const ncclUniqueId *ids, int count, int rank,
                                         uint64_t *hash);
/* Fills in `comm->links`. Called without the lock. */
ncclResult_t bootstrap_connect(communicator *comm);

/* link.c. The socket calls need no lock, and give up when `wake`, unless it is -1, is written. */
bool socket_await(int socket, int wake);
bool socket_read(int socket, void *bytes, size_t size, int wake);
bool socket_write(int socket, const void *bytes, size_t size);
/* Drops the lock while it writes. */
void link_post(peer_link *link, header head, const void *bytes);
/* Files messages until the communicator is woken. Called without the lock. */
void links_serve(communicator *comm);
void links_close(communicator *comm);
void inbox_add(inbox *box, message *arrived);
message *inbox_take(inbox *box);
/* For a call that needs `peer`, who has gone: fails the communicator if NCCL would notice. */
void link_lost(communicator *comm, int peer);

/* comm.c */
ncclResult_t comm_find(const char *call, ncclComm_t handle, communicator **found);
/* Refuses a communicator that cannot take a call now. */
ncclResult_t comm_check_ready(const char *call, communicator *comm);
/* Notes that this thread returns from a call that is still in progress. */
void comm_leave_call(communicator *comm);
/* Keeps the first error, for ncclCommGetAsyncError. */
void comm_fail(communicator *comm, ncclResult_t error);
ncclResult_t comm_await_init(communicator *comm);

/* group.c */
void group_start(void);
/* Remembers `result` for the outermost end, and ends one level. */
ncclResult_t group_end(ncclResult_t result);
ncclResult_t group_add(const operation *op);
void group_add_init(communicator *comm);
/* Launches, or after a failure drops, a non-blocking group whose handshakes are over. */
void group_advance(batch *deferred);

/* calls.c */
const char *op_name(op_kind kind);

/* buffers.c */
registration *registration_find(const communicator *comm, const void *pointer, size_t size);
bool registration_has_ended(const registration *used);
void registrations_end(const communicator *comm);

/* operators.c */
/* Copies what the operation needs of its operator, which may then be destroyed. */
ncclResult_t operator_resolve(operation *op);
/* One part of the input times the scalar, to be freed. */
char *operator_premultiply(const operation *op, const char *input);

/* kernel.c */
void kernel_run(standin_work *work);

/* reduce.c */
size_t type_size(ncclDataType_t type);
/* `output` may be one of the inputs. */
void reduce(const signature *call, const char *const *inputs, int ranks, char *output);

#endif
