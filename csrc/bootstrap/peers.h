/* The node-local peers: their bells and flight records, control messages to and from them, and
 * whether they are alive.
 *
 * Each rank listens on an abstract Unix socket, and connects at its start to every rank that is
 * already running. This is where a dead peer is noticed: the kernel closes its socket, and no
 * disconnect message came first. A thread, "ost-peers", reads the sockets and rings this rank's
 * bell. Every call is thread-safe, and none but ost_peers_close waits for a peer. */
#ifndef OST_BOOTSTRAP_PEERS_H
#define OST_BOOTSTRAP_PEERS_H

#include <stdbool.h>

#include "base/crowding.h"
#include "base/error.h"
#include "base/socket.h"
#include "bootstrap/epochs.h"
#include "layout/ranks.h"
#include "record/record.h"

enum { OST_SOCKET_PREFIX_BYTES = 72 };

typedef struct ost_peers ost_peers;

typedef enum {
    OST_PEER_UNSEEN, /* not started yet */
    OST_PEER_ALIVE,
    OST_PEER_SHUT_DOWN, /* it shut down */
    OST_PEER_DIED,
    OST_PEER_EXITED_UNSEEN, /* it exited before it connected, and its launcher says so */
} ost_peer_state;

/* A later message from one sender with one tag replaces an earlier one that was not taken. */
typedef struct {
    uint64_t tag;
    uint64_t value;
} ost_control_message;

/* Ranks with equal `prefix` and `generation` are one job. */
typedef struct {
    const char *prefix;
    int32_t generation, rank, size;
    uint64_t host;    /* a rank that names another is no peer, though its socket may be in reach */
    bool among_hosts; /* such ranks are expected, and the job may be larger than a host can hold */
} ost_peers_settings;

/* Only one may be open in a process. A large job raises the soft limit of open files. */
OST_CHECKED ost_status ost_peers_open(ost_peers **opened, const ost_peers_settings *settings,
                                      ost_error *error);
/* Sends the disconnect messages and closes the sockets, after up to 2 s for hellos that the kernel
 * has refused. Bells and records stay mapped until ost_peers_free. */
void ost_peers_close(ost_peers *peers);
void ost_peers_free(ost_peers *peers);

/* NULL until that rank is connected. This rank's own are always there. */
ost_bell *ost_peers_bell(const ost_peers *peers, int32_t rank);
ost_record *ost_peers_record(const ost_peers *peers, int32_t rank);

/* It lists the connected ranks. */
ost_crowding *ost_peers_crowding(ost_peers *peers);

/* Everything that a rank sent has arrived before it is reported gone. */
ost_peer_state ost_peers_state(ost_peers *peers, int32_t rank);

/* OST_ERR_BACKEND if connecting has failed for good, as when ranks differ on the job's size. */
OST_CHECKED ost_status ost_peers_check(ost_peers *peers, ost_error *error);

/* If the kernel keeps refusing descriptors of this rank's or a peer's, appends that to the `cause`
 * of a timeout and returns true. */
bool ost_peers_explain_delay(ost_peers *peers, ost_error *cause);

/* False if the message could not be sent yet. If the kernel refused the descriptor, this rank's
 * bell rings when it is time to try again. `descriptor`, or -1, stays the caller's. */
bool ost_peers_send(ost_peers *peers, int32_t rank, ost_control_message control, int descriptor);

/* Copies the waiting message from `rank` that has `control->tag`, if there is one, and leaves it in
 * the inbox. */
bool ost_peers_peek(ost_peers *peers, int32_t rank, ost_control_message *control);
/* Removes that message if it has not been replaced, and returns its descriptor to the caller: -1 if
 * it had none, and OST_DESCRIPTOR_LOST if this process had too many files open to receive it. */
int ost_peers_take(ost_peers *peers, int32_t rank, ost_control_message control);

/* The group's last epoch that has ended, by this rank's knowledge or a peer's report; or 0. */
uint64_t ost_peers_last_epoch(ost_peers *peers, uint64_t group);

/* Records that the group's `epoch` has ended. A `cause` is sent to the connected `members`, unless
 * a member has already reported it. Returns whether it was sent. */
bool ost_peers_end_epoch(ost_peers *peers, uint64_t group, uint64_t epoch, const ost_ranks *members,
                         const ost_error *cause);

/* The group's last epoch that is known to have failed, or 0. */
uint64_t ost_peers_last_failed_epoch(ost_peers *peers, uint64_t group);

/* Records a failure that was reported over the OOB channel. */
void ost_peers_take_report(ost_peers *peers, uint64_t group, uint64_t epoch, int32_t reporter,
                           const ost_error *cause);

/* Changes whenever a peer reports a failure. */
uint64_t ost_peers_count_reports(const ost_peers *peers);

/* Whether a peer has reported the failure of that epoch, or of a later one. */
bool ost_peers_find_report(ost_peers *peers, uint64_t group, uint64_t epoch, ost_report *report);

#endif
