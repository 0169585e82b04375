#include "bootstrap/peers.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

#include "base/clock.h"
#include "base/hash.h"
#include "base/thread.h"
#include "bootstrap/peers_state.h"

enum { CONNECT_TRIES = 5000 };

#define RETRY_LIMIT_AT_CLOSE (2 * OST_SECOND)

static ost_peers *open_peers;

static void close_descriptors(ost_peers *peers)
{
    close_descriptor(&peers->listener);
    close_descriptor(&peers->poller);
    close_descriptor(&peers->stop_signal);
    close_descriptor(&peers->retry_timer);
    close_descriptor(&peers->bell_descriptor);
    for (connection *each = peers->connections; each; each = each->next)
        close_descriptor(&each->socket);
    for (int32_t rank = 0; rank < peers->size; rank++)
        for (inbox_entry *item = peers->of[rank].inbox; item; item = item->next)
            close_descriptor(&item->descriptor);
}

/* A child that kept the sockets would hide its parent's death. */
static void close_in_child(void)
{
    if (open_peers)
        close_descriptors(open_peers);
    open_peers = NULL;
    drop_lock();
}

static void register_fork_handler(void)
{
    pthread_atfork(take_lock, drop_lock, close_in_child);
}

static void *run_thread(void *argument)
{
    ost_peers *peers = argument;
    for (bool stopping = false; !stopping;) {
        struct epoll_event first;
        const bool broken = epoll_wait(peers->poller, &first, 1, -1) < 0 && errno != EINTR;
        take_lock();
        if (broken)
            ost_peers_record_errno(peers, "wait for peers");
        stopping = broken || ost_peers_receive_all(peers);
        drop_lock();
    }
    return NULL;
}

typedef struct {
    char text[OST_SOCKET_NAME_BYTES + 1];
} socket_name;

static socket_name name_of(const ost_peers *peers, int32_t generation, int32_t rank)
{
    socket_name name;
    snprintf(name.text, sizeof name.text, "%s/%d/%d", peers->prefix, generation, rank);
    return name;
}

static ost_status start_listening(ost_peers *peers, int32_t generation, ost_error *error)
{
    peer *self = &peers->of[peers->rank];
    OST_TRY(ost_segment_create(&self->page, sizeof(shared_page), &peers->bell_descriptor, error));
    self->bell = self->page.base;
    const uint64_t job = ost_hash_bytes(peers->prefix, strlen(peers->prefix));
    ost_record_open(ost_peers_record(peers, peers->rank), ost_hash_add(job, (uint64_t)generation),
                    peers->rank, peers->size);
    self->state = OST_PEER_ALIVE;
    peers->listener = ost_socket_listen(name_of(peers, generation, peers->rank).text);
    if (peers->listener < 0 && errno == EADDRINUSE)
        return ost_fail(error, OST_ERR_BACKEND,
                        "another process is already rank %d of this job; give each process its own "
                        "rank, and each job its own MASTER_PORT or ORTHOSTRAT_STORE, and make no "
                        "groups in a rank's worker processes",
                        peers->rank);
    if (peers->listener < 0 || (peers->poller = epoll_create1(EPOLL_CLOEXEC)) < 0 ||
        (peers->stop_signal = eventfd(0, EFD_CLOEXEC)) < 0 ||
        (peers->retry_timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK)) < 0 ||
        ost_peers_poll_for_input(peers, peers->retry_timer, &peers->retry_timer) < 0 ||
        ost_peers_poll_for_input(peers, peers->listener, &peers->listener) < 0 ||
        ost_peers_poll_for_input(peers, peers->stop_signal, &peers->stop_signal) < 0)
        return ost_fail(error, OST_ERR_BACKEND, "cannot listen for peers: %s", strerror(errno));
    OST_TRY(ost_thread_start(&peers->thread, "ost-peers", run_thread, peers, error));
    peers->has_thread = true;
    return OST_OK;
}

static void link_if_running(ost_peers *peers, int32_t generation, int32_t rank)
{
    for (int tries = 1; peers->of[rank].state == OST_PEER_UNSEEN; tries++) {
        const int socket = ost_socket_connect(name_of(peers, generation, rank).text);
        if (socket >= 0) {
            ost_peers_add_connection(peers, socket, rank);
            return;
        }
        if (errno != EAGAIN || tries == CONNECT_TRIES) {
            if (errno != ECONNREFUSED)
                ost_peers_record_errno(peers, "connect to a peer");
            return;
        }
        /* Its backlog is full. It may be waiting on ours, so let our thread accept. */
        drop_lock();
        ost_sleep(OST_MILLISECOND);
        take_lock();
    }
}

ost_status ost_peers_open(ost_peers **opened, const ost_peers_settings *settings, ost_error *error)
{
    const int32_t size = settings->size;
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, register_fork_handler);
    if (size > OST_MAX_HOST_RANKS && !settings->among_hosts)
        return ost_fail(
            error, OST_ERR_BACKEND,
            "the job has %d ranks, but one host can hold at most %d; across hosts, "
            "set ORTHOSTRAT_STORE, and to try out a larger layout, use the \"dry\" backend",
            size, OST_MAX_HOST_RANKS);
    ost_peers *peers = calloc(1, sizeof *peers + (size_t)size * sizeof(peer));
    if (!peers)
        return ost_fail_memory(error);
    peers->rank = settings->rank;
    peers->size = size;
    peers->host = settings->host;
    peers->among_hosts = settings->among_hosts;
    peers->listener = peers->poller = peers->stop_signal = peers->bell_descriptor = -1;
    peers->retry_timer = -1;
    ost_socket_make_room(2 * (size_t)(size < OST_MAX_HOST_RANKS ? size : OST_MAX_HOST_RANKS));
    snprintf(peers->prefix, sizeof peers->prefix, "%s", settings->prefix);
    take_lock();
    open_peers = peers;
    const ost_status status = start_listening(peers, settings->generation, error);
    for (int32_t other = 0; status == OST_OK && other < size; other++)
        link_if_running(peers, settings->generation, other);
    drop_lock();
    if (status != OST_OK) {
        ost_peers_close(peers);
        ost_peers_free(peers);
        return status;
    }
    *opened = peers;
    return OST_OK;
}

/* A peer cannot take what this rank has sent to it in a group until it has this rank's hello. */
static void finish_hellos(ost_peers *peers)
{
    const int64_t deadline = ost_now() + RETRY_LIMIT_AT_CLOSE;
    take_lock();
    while (!ost_peers_send_owed_hellos(peers) && ost_now() < deadline) {
        drop_lock();
        ost_sleep(10 * OST_MILLISECOND);
        take_lock();
    }
    drop_lock();
}

void ost_peers_close(ost_peers *peers)
{
    if (peers->has_thread) {
        finish_hellos(peers);
        eventfd_write(peers->stop_signal, 1);
        pthread_join(peers->thread, NULL);
    }
    take_lock();
    /* A peer that has just connected should get the record too, which says why this rank is
     * leaving. */
    if (peers->has_thread)
        ost_peers_accept_connections(peers);
    for (connection *each = peers->connections; each; each = each->next)
        if (each->socket >= 0)
            ost_peers_send_message(peers, each, DISCONNECT, (ost_control_message){0}, -1);
    close_descriptors(peers);
    open_peers = NULL;
    drop_lock();
}

void ost_peers_free(ost_peers *peers)
{
    for (connection *each = peers->connections, *next; each; each = next) {
        next = each->next;
        free(each);
    }
    for (int32_t rank = 0; rank < peers->size; rank++) {
        ost_segment_detach(&peers->of[rank].page);
        for (inbox_entry *item = peers->of[rank].inbox, *next; item; item = next) {
            next = item->next;
            free(item);
        }
    }
    ost_epochs_free(&peers->epochs);
    free(peers);
}

ost_crowding *ost_peers_crowding(ost_peers *peers)
{
    return &peers->crowding;
}

ost_bell *ost_peers_bell(const ost_peers *peers, int32_t rank)
{
    return peers->of[rank].bell;
}

ost_record *ost_peers_record(const ost_peers *peers, int32_t rank)
{
    shared_page *page =
        rank >= 0 && rank < peers->size ? (shared_page *)peers->of[rank].bell : NULL;
    return page ? &page->record : NULL;
}

static bool launcher_says_ended(const ost_peers *peers, const char *who)
{
    socket_name ended;
    snprintf(ended.text, sizeof ended.text, "%s/ended/%s", peers->prefix, who);
    int socket = ost_socket_connect(ended.text);
    /* The launcher never accepts, so a full backlog is an answer too. */
    const bool is_listening = socket >= 0 || errno == EAGAIN;
    close_descriptor(&socket);
    return is_listening;
}

/* One answer serves a whole pass over the ranks. If each waiting rank asked about each late one,
 * the ranks of a large job would leave no CPU time for the late ones to start. */
static bool has_any_rank_ended(ost_peers *peers)
{
    if (ost_now() < peers->none_ended_until)
        return false;
    if (launcher_says_ended(peers, "any"))
        return true;
    const int32_t local = peers->size < OST_MAX_HOST_RANKS ? peers->size : OST_MAX_HOST_RANKS;
    peers->none_ended_until = ost_now() + 10 * OST_MICROSECOND * local;
    return false;
}

ost_peer_state ost_peers_state(ost_peers *peers, int32_t rank)
{
    /* A connected rank's socket shows its end, so the launcher need not be asked. */
    if (peers->of[rank].state != OST_PEER_UNSEEN || peers->of[rank].is_hello_delayed)
        return peers->of[rank].state;
    take_lock();
    if (has_any_rank_ended(peers)) {
        char number[16];
        snprintf(number, sizeof number, "%d", rank);
        if (launcher_says_ended(peers, number))
            ost_peers_mark_gone(peers, rank);
    }
    drop_lock();
    return peers->of[rank].state;
}

ost_status ost_peers_check(ost_peers *peers, ost_error *error)
{
    take_lock();
    const ost_status status = peers->fault.status;
    if (status != OST_OK)
        *error = peers->fault;
    drop_lock();
    return status;
}

bool ost_peers_explain_delay(ost_peers *peers, ost_error *cause)
{
    take_lock();
    bool is_delayed = ost_peers_is_being_refused(peers, ost_now());
    drop_lock();
    for (int32_t rank = 0; rank < peers->size; rank++)
        is_delayed |= peers->of[rank].is_hello_delayed && peers->of[rank].state == OST_PEER_UNSEEN;
    if (is_delayed)
        ost_error_append(cause, "; ranks cannot share memory while this user's processes keep more "
                                "descriptors in flight than `ulimit -n` allows");
    return is_delayed;
}
