#include "bootstrap/peers.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/hash.h"
#include "base/segment.h"
#include "base/thread.h"

/* Changes with the messages here, the layout of any shared memory, or the algorithms on it. */
enum { PROTOCOL = 4 };
enum { CONNECT_TRIES = 5000 };

/* What a rank shares with all others. */
typedef struct {
    ost_bell bell;
    ost_record record;
} shared_page;

typedef enum { HELLO, NOTE, FAILURE, GOODBYE } message_type;

typedef struct {
    uint32_t protocol, type;
    int32_t rank, size;
    uint64_t host;
    ost_control_message note; /* of a FAILURE: the group, and its count of endings */
} message;

/* A FAILURE brings its cause. */
typedef struct {
    message head;
    ost_error cause;
} long_message;

typedef struct mail {
    struct mail *next;
    ost_control_message note;
    int descriptor;
} mail;

/* Two ranks that start together may connect to each other, so a peer can have two of these. */
typedef struct connection {
    struct connection *next;
    int socket;   /* -1 once closed */
    int32_t rank; /* -1 until it has said hello */
} connection;

typedef struct {
    _Atomic ost_peer_state state;
    ost_bell *_Atomic bell;
    ost_segment page;
    connection *outgoing;
    mail *inbox;
    bool said_goodbye;
} peer;

struct ost_peers {
    int32_t rank, size;
    uint64_t host;
    bool among_hosts;
    char prefix[OST_SOCKET_PREFIX_BYTES];
    int listener, poller, stop_signal, bell_descriptor;
    pthread_t thread;
    bool has_thread;
    connection *connections;
    ost_epochs endings;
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
    close_descriptor(&peers->bell_descriptor);
    for (connection *each = peers->connections; each; each = each->next)
        close_descriptor(&each->socket);
    for (int32_t rank = 0; rank < peers->size; rank++)
        for (mail *item = peers->of[rank].inbox; item; item = item->next)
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

static void watch_forks(void)
{
    pthread_atfork(take_lock, drop_lock, close_in_child);
}

static void note_system_fault(ost_peers *peers, const char *action)
{
    if (peers->fault.status == OST_OK)
        ost_error_set(&peers->fault, OST_ERR_BACKEND, "cannot %s: %s", action, strerror(errno));
}

static int send_message(const ost_peers *peers, const connection *to, message_type type,
                        ost_control_message note, int descriptor)
{
    const message content = {PROTOCOL, type, peers->rank, peers->size, peers->host, note};
    return ost_socket_send(to->socket, &content, sizeof content, descriptor);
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
        note_system_fault(peers, "watch a peer's socket");
        free(added);
        close(socket);
        return;
    }
    *added = (connection){.next = peers->connections, .socket = socket, .rank = rank};
    peers->connections = added;
    if (send_message(peers, added, HELLO, (ost_control_message){0}, peers->bell_descriptor) < 0 &&
        errno != EPIPE && errno != ECONNRESET)
        note_system_fault(peers, "greet a peer");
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
            note_system_fault(peers, "accept a peer's connection");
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
        note_system_fault(peers, "link to a peer");
        return;
    }
    if (sender->state != OST_PEER_UNSEEN ||
        ost_segment_attach(&sender->page, sizeof(shared_page), descriptor, &peers->fault) != OST_OK)
        return;
    sender->outgoing = from;
    sender->bell = sender->page.base;
    sender->state = OST_PEER_ALIVE;
}

static mail **find_mail(peer *sender, uint64_t tag)
{
    mail **place = &sender->inbox;
    while (*place && (*place)->note.tag != tag)
        place = &(*place)->next;
    return place;
}

static void receive_note(ost_peers *peers, peer *sender, ost_control_message note, int *descriptor)
{
    mail **place = find_mail(sender, note.tag);
    if (*place) {
        close_descriptor(&(*place)->descriptor);
    } else if (!(*place = calloc(1, sizeof **place))) {
        note_system_fault(peers, "keep a peer's note");
        return;
    }
    (*place)->note = note;
    (*place)->descriptor = *descriptor;
    *descriptor = -1;
}

static void record_report(ost_peers *peers, ost_control_message ending, int32_t reporter,
                          const ost_error *cause)
{
    const ost_report report = {.reporter = reporter, .cause = *cause};
    if (!ost_epochs_record(&peers->endings, ending.tag, ending.value, true, &report))
        note_system_fault(peers, "keep a peer's report");
    peers->reports++;
}

static void disown(ost_peers *peers, connection *from, int32_t rank)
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
        disown(peers, from, content->rank);
    else if (content->type == HELLO)
        receive_hello(peers, from, content->rank, *descriptor);
    else if (content->type == NOTE)
        receive_note(peers, &peers->of[content->rank], content->note, descriptor);
    else if (content->type == FAILURE)
        record_report(peers, content->note, content->rank, &whole->cause);
    else
        peers->of[content->rank].said_goodbye = true;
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
                note_system_fault(peers, "read from a peer");
            break;
        }
        receive(peers, from, &content, &descriptor);
        close_descriptor(&descriptor);
    }
    return false;
}

static void mark_gone(ost_peers *peers, int32_t rank)
{
    /* Its last words may be on another connection, even one not accepted yet. */
    accept_connections(peers);
    for (connection *each = peers->connections; each; each = each->next)
        if (each->rank == rank || each->rank < 0)
            drain(peers, each);
    peer *gone = &peers->of[rank];
    gone->state = gone->said_goodbye ? OST_PEER_LEFT : gone->bell ? OST_PEER_DIED : OST_PEER_ENDED;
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
static bool take_in_mail(ost_peers *peers)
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
        else
            serve(peers, source);
    }
    if (count > 0)
        ost_bell_ring(peers->of[peers->rank].bell);
    return stopping;
}

static void *keep_taking_in_mail(void *argument)
{
    ost_peers *peers = argument;
    for (bool stopping = false; !stopping;) {
        struct epoll_event first;
        const bool broken = epoll_wait(peers->poller, &first, 1, -1) < 0 && errno != EINTR;
        take_lock();
        if (broken)
            note_system_fault(peers, "wait for peers");
        stopping = broken || take_in_mail(peers);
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
        poll_for_input(peers, peers->listener, &peers->listener) < 0 ||
        poll_for_input(peers, peers->stop_signal, &peers->stop_signal) < 0)
        return ost_fail(error, OST_ERR_BACKEND, "cannot listen for peers: %s", strerror(errno));
    OST_TRY(ost_thread_start(&peers->thread, "ost-peers", keep_taking_in_mail, peers, error));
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
                note_system_fault(peers, "connect to a peer");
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
    pthread_once(&once, watch_forks);
    if (size > OST_MAX_HOST_RANKS && !settings->among_hosts)
        return ost_fail(
            error, OST_ERR_BACKEND,
            "the job has %d ranks, but one host can hold at most %d; across hosts, "
            "set ORTHOSTRAT_STORE, and to try out a larger layout, use the \"dry\" back end",
            size, OST_MAX_HOST_RANKS);
    ost_peers *peers = calloc(1, sizeof *peers + (size_t)size * sizeof(peer));
    if (!peers)
        return ost_fail_memory(error);
    peers->rank = settings->rank;
    peers->size = size;
    peers->host = settings->host;
    peers->among_hosts = settings->among_hosts;
    peers->listener = peers->poller = peers->stop_signal = peers->bell_descriptor = -1;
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

void ost_peers_close(ost_peers *peers)
{
    if (peers->has_thread) {
        eventfd_write(peers->stop_signal, 1);
        pthread_join(peers->thread, NULL);
    }
    take_lock();
    /* One that has just called should get the record too, which says why this rank is leaving. */
    if (peers->has_thread)
        accept_connections(peers);
    for (connection *each = peers->connections; each; each = each->next)
        if (each->socket >= 0)
            send_message(peers, each, GOODBYE, (ost_control_message){0}, -1);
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
        for (mail *item = peers->of[rank].inbox, *next; item; item = next) {
            next = item->next;
            free(item);
        }
    }
    ost_epochs_free(&peers->endings);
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

ost_peer_state ost_peers_state(ost_peers *peers, int32_t rank)
{
    if (peers->of[rank].state != OST_PEER_UNSEEN)
        return peers->of[rank].state;
    socket_name ended;
    snprintf(ended.text, sizeof ended.text, "%s/ended/%d", peers->prefix, rank);
    take_lock();
    int socket = ost_socket_connect(ended.text);
    /* The launcher never accepts, so a full backlog is an answer too. */
    if (socket >= 0 || errno == EAGAIN)
        mark_gone(peers, rank);
    close_descriptor(&socket);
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

bool ost_peers_send(ost_peers *peers, int32_t rank, ost_control_message note, int descriptor)
{
    take_lock();
    const connection *to = peers->of[rank].outgoing;
    const bool sent = to && to->socket >= 0 && send_message(peers, to, NOTE, note, descriptor) == 0;
    drop_lock();
    return sent;
}

bool ost_peers_peek(ost_peers *peers, int32_t rank, ost_control_message *note)
{
    take_lock();
    const mail *item = *find_mail(&peers->of[rank], note->tag);
    if (item)
        *note = item->note;
    drop_lock();
    return item != NULL;
}

int ost_peers_take(ost_peers *peers, int32_t rank, ost_control_message note)
{
    int descriptor = -1;
    take_lock();
    mail **place = find_mail(&peers->of[rank], note.tag), *item = *place;
    if (item && item->note.value == note.value) {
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
    take_in_mail(peers);
    const ost_epoch *ending = ost_epochs_find(&peers->endings, group);
    const uint64_t count = ending ? ending->count : 0;
    drop_lock();
    return count;
}

bool ost_peers_end_epoch(ost_peers *peers, uint64_t group, uint64_t count, const ost_ranks *members,
                         const ost_error *cause)
{
    take_lock();
    const ost_epoch *known = ost_epochs_find(&peers->endings, group);
    const bool is_news = cause && (!known || known->count < count);
    if (is_news) {
        const long_message content = {
            {PROTOCOL, FAILURE, peers->rank, peers->size, peers->host, {group, count}}, *cause};
        for (int32_t i = 0; i < members->size; i++) {
            const connection *to = peers->of[ost_ranks_at(members, i)].outgoing;
            if (to && to->socket >= 0)
                ost_socket_send(to->socket, &content, sizeof content, -1);
        }
    }
    if (!ost_epochs_record(&peers->endings, group, count, cause != NULL, NULL))
        note_system_fault(peers, "record a group's end");
    drop_lock();
    return is_news;
}

uint64_t ost_peers_last_failed_epoch(ost_peers *peers, uint64_t group)
{
    take_lock();
    const ost_epoch *ending = ost_epochs_find(&peers->endings, group);
    const uint64_t number = ending ? ending->last_failed : 0;
    drop_lock();
    return number;
}

void ost_peers_take_report(ost_peers *peers, uint64_t group, uint64_t count, int32_t reporter,
                           const ost_error *cause)
{
    take_lock();
    record_report(peers, (ost_control_message){group, count}, reporter, cause);
    drop_lock();
}

uint64_t ost_peers_count_reports(const ost_peers *peers)
{
    return peers->reports;
}

bool ost_peers_find_report(ost_peers *peers, uint64_t group, uint64_t count, ost_report *report)
{
    take_lock();
    const ost_epoch *ending = ost_epochs_find(&peers->endings, group);
    const bool found = ending && ending->count >= count && ending->report;
    if (found)
        *report = *ending->report;
    drop_lock();
    return found;
}
