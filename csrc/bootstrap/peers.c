#include "bootstrap/peers.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/hash.h"
#include "base/segment.h"
#include "base/thread.h"

/* Changes with the messages here, the layout of any shared memory, or the algorithms on it. */
enum { PROTOCOL = 5 };
enum { CONNECT_TRIES = 5000 };

/* The kernel refuses to send a descriptor while a user has more of them in flight than the sender
 * may open, which happens whenever many ranks join at once. Such a send is retried for as long as
 * it takes: any slow process of the user's can be the cause. */
#define FIRST_RETRY_DELAY OST_MILLISECOND
#define LONGEST_RETRY_DELAY (256 * OST_MILLISECOND)
#define RETRY_LIMIT_AT_CLOSE (2 * OST_SECOND)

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
    peer of[];
};

/* One lock for the process, so that a fork finds every socket either listed or not yet made. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ost_peers *open_peers;

static void close_descriptor(int *descriptor)
{
    if (*descriptor >= 0)
        close(*descriptor);
    *descriptor = -1;
}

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

static void take_lock(void)
{
    pthread_mutex_lock(&lock);
}

static void drop_lock(void)
{
    pthread_mutex_unlock(&lock);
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

static void record_system_fault(ost_peers *peers, const char *action)
{
    const char *remedy =
        errno == EMFILE ? "; a rank needs up to two for each peer on its host, so raise `ulimit -n`"
                        : "";
    if (peers->fault.status == OST_OK)
        ost_error_set(&peers->fault, OST_ERR_BACKEND, "cannot %s: %s%s", action, strerror(errno),
                      remedy);
}

static bool is_being_refused(const ost_peers *peers, int64_t now)
{
    return peers->last_refusal && now - peers->last_refusal < 16 * LONGEST_RETRY_DELAY;
}

/* The timer has the thread send the hellos that are owed, and ring the bell for other senders. */
static void schedule_retry(ost_peers *peers)
{
    const int64_t now = ost_now();
    if (!is_being_refused(peers, now))
        peers->first_refusal = now;
    peers->last_refusal = now;
    const int64_t waited = now - peers->first_refusal;
    if (peers->is_retry_scheduled)
        return;
    const int64_t delay = waited < LONGEST_RETRY_DELAY ? waited : LONGEST_RETRY_DELAY;
    const struct itimerspec once = {.it_value = ost_timespec(FIRST_RETRY_DELAY + delay)};
    peers->is_retry_scheduled = timerfd_settime(peers->retry_timer, 0, &once, NULL) == 0;
}

/* Returns 0, or the error's number. */
static int send_message(ost_peers *peers, const connection *to, message_type type,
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
    errno = send_message(peers, to, HELLO, (ost_control_message){0}, peers->bell_descriptor);
    to->owes_hello = errno == ETOOMANYREFS;
    if (errno && !to->owes_hello && errno != EPIPE && errno != ECONNRESET)
        record_system_fault(peers, "greet a peer");
}

/* Returns whether all have been sent. */
static bool send_owed_hellos(ost_peers *peers)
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
    send_owed_hellos(peers);
}

static int poll_for_input(const ost_peers *peers, int descriptor, void *source)
{
    struct epoll_event interest = {.events = EPOLLIN, .data.ptr = source};
    return epoll_ctl(peers->poller, EPOLL_CTL_ADD, descriptor, &interest);
}

static void add_connection(ost_peers *peers, int socket, int32_t rank)
{
    connection *added = malloc(sizeof *added);
    if (!added || poll_for_input(peers, socket, added) < 0) {
        record_system_fault(peers, "watch a peer's socket");
        free(added);
        close(socket);
        return;
    }
    *added = (connection){.next = peers->connections, .socket = socket, .rank = rank};
    peers->connections = added;
    send_hello(peers, added);
    if (added->owes_hello)
        send_message(peers, added, HELLO_DELAYED, (ost_control_message){0}, -1);
}

static void accept_connections(ost_peers *peers)
{
    while (peers->listener >= 0) {
        const int socket = ost_socket_accept(peers->listener);
        if (socket >= 0) {
            add_connection(peers, socket, -1);
        } else if (errno == EAGAIN) {
            return;
        } else if (errno != EPERM && errno != ECONNABORTED) {
            record_system_fault(peers, "accept a peer's connection");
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
        record_system_fault(peers, "link to a peer");
        return;
    }
    if (sender->state != OST_PEER_UNSEEN ||
        ost_segment_attach(&sender->page, sizeof(shared_page), descriptor, &peers->fault) != OST_OK)
        return;
    sender->outgoing = from;
    sender->bell = sender->page.base;
    sender->state = OST_PEER_ALIVE;
}

static void receive_delay(ost_peers *peers, connection *from, int32_t rank)
{
    from->rank = rank;
    peers->of[rank].is_hello_delayed = true;
}

static inbox_entry **find_inbox_entry(peer *sender, uint64_t tag)
{
    inbox_entry **place = &sender->inbox;
    while (*place && (*place)->control.tag != tag)
        place = &(*place)->next;
    return place;
}

static void receive_control(ost_peers *peers, peer *sender, ost_control_message control,
                            int *descriptor)
{
    inbox_entry **place = find_inbox_entry(sender, control.tag);
    if (*place) {
        close_descriptor(&(*place)->descriptor);
    } else if (!(*place = calloc(1, sizeof **place))) {
        record_system_fault(peers, "keep a peer's message");
        return;
    }
    (*place)->control = control;
    (*place)->descriptor = *descriptor;
    *descriptor = -1;
}

static void record_report(ost_peers *peers, ost_control_message entry, int32_t reporter,
                          const ost_error *cause)
{
    const ost_report report = {.reporter = reporter, .cause = *cause};
    if (!ost_epochs_record(&peers->epochs, entry.tag, entry.value, true, &report))
        record_system_fault(peers, "keep a peer's report");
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
        record_report(peers, content->control, content->rank, &whole->cause);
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
                record_system_fault(peers, "read from a peer");
            break;
        }
        receive(peers, from, &content, &descriptor);
        close_descriptor(&descriptor);
    }
    return false;
}

static void mark_gone(ost_peers *peers, int32_t rank)
{
    /* Its last messages may be on another connection, even on one that is not accepted yet. */
    accept_connections(peers);
    for (connection *each = peers->connections; each; each = each->next)
        if (each->rank == rank || each->rank < 0)
            drain(peers, each);
    peer *gone = &peers->of[rank];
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
        mark_gone(peers, from->rank);
}

/* Returns whether the thread is to stop. */
static bool receive_all(ost_peers *peers)
{
    struct epoll_event events[64];
    const int count = epoll_wait(peers->poller, events, (int)OST_LENGTH(events), 0);
    bool stopping = false;
    for (int i = 0; i < count; i++) {
        void *source = events[i].data.ptr;
        if (source == &peers->stop_signal)
            stopping = true;
        else if (source == &peers->listener)
            accept_connections(peers);
        else if (source == &peers->retry_timer)
            retry_sends(peers);
        else
            serve(peers, source);
    }
    if (count > 0)
        ost_bell_ring(peers->of[peers->rank].bell);
    return stopping;
}

static void *run_thread(void *argument)
{
    ost_peers *peers = argument;
    for (bool stopping = false; !stopping;) {
        struct epoll_event first;
        const bool broken = epoll_wait(peers->poller, &first, 1, -1) < 0 && errno != EINTR;
        take_lock();
        if (broken)
            record_system_fault(peers, "wait for peers");
        stopping = broken || receive_all(peers);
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
        poll_for_input(peers, peers->retry_timer, &peers->retry_timer) < 0 ||
        poll_for_input(peers, peers->listener, &peers->listener) < 0 ||
        poll_for_input(peers, peers->stop_signal, &peers->stop_signal) < 0)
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
            add_connection(peers, socket, rank);
            return;
        }
        if (errno != EAGAIN || tries == CONNECT_TRIES) {
            if (errno != ECONNREFUSED)
                record_system_fault(peers, "connect to a peer");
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
    while (!send_owed_hellos(peers) && ost_now() < deadline) {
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
        accept_connections(peers);
    for (connection *each = peers->connections; each; each = each->next)
        if (each->socket >= 0)
            send_message(peers, each, DISCONNECT, (ost_control_message){0}, -1);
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
            mark_gone(peers, rank);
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
    bool is_delayed = is_being_refused(peers, ost_now());
    drop_lock();
    for (int32_t rank = 0; rank < peers->size; rank++)
        is_delayed |= peers->of[rank].is_hello_delayed && peers->of[rank].state == OST_PEER_UNSEEN;
    if (is_delayed)
        ost_error_append(cause, "; ranks cannot share memory while this user's processes keep more "
                                "descriptors in flight than `ulimit -n` allows");
    return is_delayed;
}

bool ost_peers_send(ost_peers *peers, int32_t rank, ost_control_message control, int descriptor)
{
    take_lock();
    const connection *to = peers->of[rank].outgoing;
    const bool sent =
        to && to->socket >= 0 && send_message(peers, to, CONTROL, control, descriptor) == 0;
    drop_lock();
    return sent;
}

bool ost_peers_peek(ost_peers *peers, int32_t rank, ost_control_message *control)
{
    take_lock();
    const inbox_entry *item = *find_inbox_entry(&peers->of[rank], control->tag);
    if (item)
        *control = item->control;
    drop_lock();
    return item != NULL;
}

int ost_peers_take(ost_peers *peers, int32_t rank, ost_control_message control)
{
    int descriptor = -1;
    take_lock();
    inbox_entry **place = find_inbox_entry(&peers->of[rank], control.tag), *item = *place;
    if (item && item->control.value == control.value) {
        descriptor = item->descriptor;
        *place = item->next;
        free(item);
    }
    drop_lock();
    return descriptor;
}

uint64_t ost_peers_last_epoch(ost_peers *peers, uint64_t group)
{
    take_lock();
    /* The caller may know of a failure by another way, before the thread has read the report. */
    receive_all(peers);
    const ost_epoch *entry = ost_epochs_find(&peers->epochs, group);
    const uint64_t epoch = entry ? entry->epoch : 0;
    drop_lock();
    return epoch;
}

bool ost_peers_end_epoch(ost_peers *peers, uint64_t group, uint64_t epoch, const ost_ranks *members,
                         const ost_error *cause)
{
    take_lock();
    const ost_epoch *known = ost_epochs_find(&peers->epochs, group);
    const bool is_news = cause && (!known || known->epoch < epoch);
    if (is_news) {
        const long_message content = {
            {PROTOCOL, FAILURE, peers->rank, peers->size, peers->host, {group, epoch}}, *cause};
        for (int32_t i = 0; i < members->size; i++) {
            const connection *to = peers->of[ost_ranks_at(members, i)].outgoing;
            if (to && to->socket >= 0)
                ost_socket_send(to->socket, &content, sizeof content, -1);
        }
    }
    if (!ost_epochs_record(&peers->epochs, group, epoch, cause != NULL, NULL))
        record_system_fault(peers, "record a group's end");
    drop_lock();
    return is_news;
}

uint64_t ost_peers_last_failed_epoch(ost_peers *peers, uint64_t group)
{
    take_lock();
    const ost_epoch *entry = ost_epochs_find(&peers->epochs, group);
    const uint64_t epoch = entry ? entry->last_failed : 0;
    drop_lock();
    return epoch;
}

void ost_peers_take_report(ost_peers *peers, uint64_t group, uint64_t epoch, int32_t reporter,
                           const ost_error *cause)
{
    take_lock();
    record_report(peers, (ost_control_message){group, epoch}, reporter, cause);
    drop_lock();
}

uint64_t ost_peers_count_reports(const ost_peers *peers)
{
    return peers->reports;
}

bool ost_peers_find_report(ost_peers *peers, uint64_t group, uint64_t epoch, ost_report *report)
{
    take_lock();
    const ost_epoch *entry = ost_epochs_find(&peers->epochs, group);
    const bool found = entry && entry->epoch >= epoch && entry->report;
    if (found)
        *report = *entry->report;
    drop_lock();
    return found;
}
