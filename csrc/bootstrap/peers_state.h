/* The state and the wire format of peers.h, for its three files alone: peers.c starts and stops,
 * peers_sockets.c reads and writes the connections, and peers_messages.c serves the inbox and the
 * epochs. */
#ifndef OST_BOOTSTRAP_PEERS_STATE_H
#define OST_BOOTSTRAP_PEERS_STATE_H

#include <pthread.h>
#include <unistd.h>

#include "base/segment.h"
#include "bootstrap/peers.h"

/* Changes with the messages here, the layout of any shared memory, or the algorithms on it. */
enum { PROTOCOL = 7 };

/* What a rank shares with all others. */
typedef struct {
    ost_bell bell;
    ost_record record;
} shared_page;

/* HELLO_DELAYED only names its sender, so that a death before the HELLO is noticed. */
typedef enum { HELLO, CONTROL, FAILURE, DISCONNECT, HELLO_DELAYED } message_type;

typedef struct {
    uint32_t protocol, type;
    int32_t rank, size;
    uint64_t host;
    ost_control_message control; /* of a FAILURE: the group and its epoch */
} message;

/* A FAILURE brings its cause. */
typedef struct {
    message head;
    ost_error cause;
} long_message;

typedef struct inbox_entry {
    struct inbox_entry *next;
    ost_control_message control;
    int descriptor;
} inbox_entry;

/* Two ranks that start together may connect to each other, so a peer can have two of these. */
typedef struct connection {
    struct connection *next;
    int socket;   /* -1 once closed */
    int32_t rank; /* -1 until it has named itself */
    bool owes_hello;
} connection;

typedef struct {
    _Atomic ost_peer_state state;
    ost_bell *_Atomic bell;
    ost_segment page;
    connection *outgoing;
    inbox_entry *inbox;
    _Atomic bool is_hello_delayed;
    bool has_disconnected;
} peer;

struct ost_peers {
    int32_t rank, size;
    uint64_t host;
    bool among_hosts;
    char prefix[OST_SOCKET_PREFIX_BYTES];
    int listener, poller, stop_signal, retry_timer, bell_descriptor;
    bool is_retry_scheduled;
    int64_t first_refusal, last_refusal; /* of those since a descriptor was last sent, or 0 */
    int64_t none_ended_until;            /* how long the launcher's last answer is trusted */
    pthread_t thread;
    bool has_thread;
    connection *connections;
    ost_epochs epochs;
    _Atomic uint64_t reports;
    ost_error fault; /* its status is OST_OK while there is none */
    ost_crowding crowding;
    peer of[];
};

/* One lock for the process, so that a fork finds every socket either listed or not yet made. */
extern pthread_mutex_t ost_peers_lock;

static inline void take_lock(void)
{
    pthread_mutex_lock(&ost_peers_lock);
}

static inline void drop_lock(void)
{
    pthread_mutex_unlock(&ost_peers_lock);
}

static inline void close_descriptor(int *descriptor)
{
    if (*descriptor >= 0)
        close(*descriptor);
    *descriptor = -1;
}

static inline inbox_entry **find_inbox_entry(peer *sender, uint64_t tag)
{
    inbox_entry **place = &sender->inbox;
    while (*place && (*place)->control.tag != tag)
        place = &(*place)->next;
    return place;
}

/* In peers_sockets.c. These need the lock. */

/* Keeps errno as the `fault`, unless there is one already. */
void ost_peers_record_errno(ost_peers *peers, const char *action);
/* Whether the kernel has lately refused to send a descriptor. */
bool ost_peers_is_being_refused(const ost_peers *peers, int64_t now);
/* Returns 0, or the error's number. */
int ost_peers_send_message(ost_peers *peers, const connection *to, message_type type,
                           ost_control_message control, int descriptor);
/* Returns whether all have been sent. */
bool ost_peers_send_owed_hellos(ost_peers *peers);
int ost_peers_poll_for_input(const ost_peers *peers, int descriptor, void *source);
void ost_peers_add_connection(ost_peers *peers, int socket, int32_t rank);
void ost_peers_accept_connections(ost_peers *peers);
void ost_peers_record_report(ost_peers *peers, ost_control_message entry, int32_t reporter,
                             const ost_error *cause);
/* Reads what the rank sent last, and then sets how it has ended. */
void ost_peers_mark_gone(ost_peers *peers, int32_t rank);
/* Returns whether the thread is to stop. */
bool ost_peers_receive_all(ost_peers *peers);

#endif
