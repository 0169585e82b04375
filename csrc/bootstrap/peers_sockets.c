/* The connections to the node-local peers: greeting them, and reading what they send. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>

#include "base/clock.h"
#include "bootstrap/peers_state.h"

/* The kernel refuses to send a descriptor while a user has more of them in flight than the sender
 * may open, which happens whenever many ranks join at once. Such a send is retried for as long as
 * it takes: any slow process of the user's can be the cause. */
#define FIRST_RETRY_DELAY OST_MILLISECOND
#define LONGEST_RETRY_DELAY (256 * OST_MILLISECOND)

pthread_mutex_t ost_peers_lock = PTHREAD_MUTEX_INITIALIZER;

void ost_peers_record_errno(ost_peers *peers, const char *action)
{
    const char *remedy =
        errno == EMFILE ? "; a rank needs up to two for each peer on its host, so raise `ulimit -n`"
                        : "";
    if (peers->fault.status == OST_OK)
        ost_error_set(&peers->fault, OST_ERR_BACKEND, "cannot %s: %s%s", action, strerror(errno),
                      remedy);
}

bool ost_peers_is_being_refused(const ost_peers *peers, int64_t now)
{
    return peers->last_refusal && now - peers->last_refusal < 16 * LONGEST_RETRY_DELAY;
}

/* The timer has the thread send the hellos that are owed, and ring the bell for other senders. */
static void schedule_retry(ost_peers *peers)
{
    const int64_t now = ost_now();
    if (!ost_peers_is_being_refused(peers, now))
        peers->first_refusal = now;
    peers->last_refusal = now;
    const int64_t waited = now - peers->first_refusal;
    if (peers->is_retry_scheduled)
        return;
    const int64_t delay = waited < LONGEST_RETRY_DELAY ? waited : LONGEST_RETRY_DELAY;
    const struct itimerspec once = {.it_value = ost_timespec(FIRST_RETRY_DELAY + delay)};
    peers->is_retry_scheduled = timerfd_settime(peers->retry_timer, 0, &once, NULL) == 0;
}

int ost_peers_send_message(ost_peers *peers, const connection *to, message_type type,
                           ost_control_message control, int descriptor)
{
    const message content = {PROTOCOL, type, peers->rank, peers->size, peers->host, control};
    const int code = ost_socket_send(to->socket, &content, sizeof content, descriptor) ? errno : 0;
    if (code == ETOOMANYREFS)
        schedule_retry(peers);
    else if (descriptor >= 0)
        peers->last_refusal = 0;
    return code;
}

static void send_hello(ost_peers *peers, connection *to)
{
    errno =
        ost_peers_send_message(peers, to, HELLO, (ost_control_message){0}, peers->bell_descriptor);
    to->owes_hello = errno == ETOOMANYREFS;
    if (errno && !to->owes_hello && errno != EPIPE && errno != ECONNRESET)
        ost_peers_record_errno(peers, "greet a peer");
}

bool ost_peers_send_owed_hellos(ost_peers *peers)
{
    for (connection *each = peers->connections; each; each = each->next) {
        if (!each->owes_hello || each->socket < 0)
            continue;
        send_hello(peers, each);
        if (each->owes_hello)
            return false;
    }
    return true;
}

static void retry_sends(ost_peers *peers)
{
    /* Disarming the timer also makes it unreadable. */
    timerfd_settime(peers->retry_timer, 0, &(struct itimerspec){0}, NULL);
    peers->is_retry_scheduled = false;
    ost_peers_send_owed_hellos(peers);
}

int ost_peers_poll_for_input(const ost_peers *peers, int descriptor, void *source)
{
    struct epoll_event interest = {.events = EPOLLIN, .data.ptr = source};
    return epoll_ctl(peers->poller, EPOLL_CTL_ADD, descriptor, &interest);
}

void ost_peers_add_connection(ost_peers *peers, int socket, int32_t rank)
{
    connection *added = malloc(sizeof *added);
    if (!added || ost_peers_poll_for_input(peers, socket, added) < 0) {
        ost_peers_record_errno(peers, "watch a peer's socket");
        free(added);
        close(socket);
        return;
    }
    *added = (connection){.next = peers->connections, .socket = socket, .rank = rank};
    peers->connections = added;
    send_hello(peers, added);
    if (added->owes_hello)
        ost_peers_send_message(peers, added, HELLO_DELAYED, (ost_control_message){0}, -1);
}

void ost_peers_accept_connections(ost_peers *peers)
{
    while (peers->listener >= 0) {
        const int socket = ost_socket_accept(peers->listener);
        if (socket >= 0) {
            ost_peers_add_connection(peers, socket, -1);
        } else if (errno == EAGAIN) {
            return;
        } else if (errno != EPERM && errno != ECONNABORTED) {
            ost_peers_record_errno(peers, "accept a peer's connection");
            epoll_ctl(peers->poller, EPOLL_CTL_DEL, peers->listener, NULL);
            return;
        }
    }
}

static void receive_hello(ost_peers *peers, connection *from, int32_t rank, int descriptor)
{
    peer *sender = &peers->of[rank];
    from->rank = rank;
    if (descriptor == OST_DESCRIPTOR_LOST) {
        errno = EMFILE;
        ost_peers_record_errno(peers, "link to a peer");
        return;
    }
    if (sender->state != OST_PEER_UNSEEN ||
        ost_segment_attach(&sender->page, sizeof(shared_page), descriptor, &peers->fault) != OST_OK)
        return;
    sender->outgoing = from;
    ost_crowding_add_peer(&peers->crowding, sender->page.base);
    sender->bell = sender->page.base;
    sender->state = OST_PEER_ALIVE;
}

static void receive_delay(ost_peers *peers, connection *from, int32_t rank)
{
    from->rank = rank;
    peers->of[rank].is_hello_delayed = true;
}

static void receive_control(ost_peers *peers, peer *sender, ost_control_message control,
                            int *descriptor)
{
    inbox_entry **place = find_inbox_entry(sender, control.tag);
    if (*place) {
        close_descriptor(&(*place)->descriptor);
    } else if (!(*place = calloc(1, sizeof **place))) {
        ost_peers_record_errno(peers, "keep a peer's message");
        return;
    }
    (*place)->control = control;
    (*place)->descriptor = *descriptor;
    *descriptor = -1;
}

void ost_peers_record_report(ost_peers *peers, ost_control_message entry, int32_t reporter,
                             const ost_error *cause)
{
    const ost_report report = {.reporter = reporter, .cause = *cause};
    if (!ost_epochs_record(&peers->epochs, entry.tag, entry.value, true, &report))
        ost_peers_record_errno(peers, "keep a peer's report");
    peers->none_ended_until = 0; /* The reporter may know of an end that came since. */
    peers->reports++;
}

static void refuse_other_host(ost_peers *peers, connection *from, int32_t rank)
{
    from->rank = -1;
    if (!peers->among_hosts)
        ost_error_set(&peers->fault, OST_ERR_BACKEND,
                      "ORTHOSTRAT_HOST_ID puts ranks %d and %d on different hosts, where they have "
                      "no way to meet; set ORTHOSTRAT_STORE to a directory that all ranks see",
                      peers->rank, rank);
}

/* Takes over `*descriptor` by setting it to -1. */
static void receive(ost_peers *peers, connection *from, const long_message *whole, int *descriptor)
{
    const message *content = &whole->head;
    if (content->protocol != PROTOCOL)
        ost_error_set(&peers->fault, OST_ERR_BACKEND,
                      "a peer runs a version of orthostrat that this one cannot talk to");
    else if (content->size != peers->size || content->rank < 0 || content->rank >= peers->size)
        ost_error_set(&peers->fault, OST_ERR_BACKEND,
                      "rank %d was told that the job has %d ranks, and rank %d that it has %d",
                      content->rank, content->size, peers->rank, peers->size);
    else if (content->host != peers->host)
        refuse_other_host(peers, from, content->rank);
    else if (content->type == HELLO)
        receive_hello(peers, from, content->rank, *descriptor);
    else if (content->type == HELLO_DELAYED)
        receive_delay(peers, from, content->rank);
    else if (content->type == CONTROL)
        receive_control(peers, &peers->of[content->rank], content->control, descriptor);
    else if (content->type == FAILURE)
        ost_peers_record_report(peers, content->control, content->rank, &whole->cause);
    else
        peers->of[content->rank].has_disconnected = true;
}

/* Returns whether the other end has closed. */
static bool drain(ost_peers *peers, connection *from)
{
    while (from->socket >= 0) {
        long_message content = {0};
        int descriptor;
        const ssize_t length =
            ost_socket_receive(from->socket, &content, sizeof content, &descriptor);
        if (length == 0)
            return true;
        if (length < 0) {
            if (errno != EAGAIN)
                ost_peers_record_errno(peers, "read from a peer");
            break;
        }
        receive(peers, from, &content, &descriptor);
        close_descriptor(&descriptor);
    }
    return false;
}

void ost_peers_mark_gone(ost_peers *peers, int32_t rank)
{
    /* Its last messages may be on another connection, even on one that is not accepted yet. */
    ost_peers_accept_connections(peers);
    for (connection *each = peers->connections; each; each = each->next)
        if (each->rank == rank || each->rank < 0)
            drain(peers, each);
    peer *gone = &peers->of[rank];
    if (gone->bell)
        gone->bell->core = -1;
    gone->state = gone->has_disconnected ? OST_PEER_SHUT_DOWN
                  : gone->bell           ? OST_PEER_DIED
                                         : OST_PEER_EXITED_UNSEEN;
}

static void serve(ost_peers *peers, connection *from)
{
    if (!drain(peers, from))
        return;
    epoll_ctl(peers->poller, EPOLL_CTL_DEL, from->socket, NULL);
    close_descriptor(&from->socket);
    if (from->rank >= 0)
        ost_peers_mark_gone(peers, from->rank);
}

bool ost_peers_receive_all(ost_peers *peers)
{
    struct epoll_event events[64];
    const int count = epoll_wait(peers->poller, events, (int)OST_LENGTH(events), 0);
    bool stopping = false;
    for (int i = 0; i < count; i++) {
        void *source = events[i].data.ptr;
        if (source == &peers->stop_signal)
            stopping = true;
        else if (source == &peers->listener)
            ost_peers_accept_connections(peers);
        else if (source == &peers->retry_timer)
            retry_sends(peers);
        else
            serve(peers, source);
    }
    if (count > 0)
        ost_bell_ring(peers->of[peers->rank].bell);
    return stopping;
}
