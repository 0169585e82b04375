/* Messages between two ranks. Each side always drains its sockets, so writers never deadlock. */
#include "library.h"

#include <errno.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

bool socket_await(int socket, int wake)
{
    struct pollfd watched[] = {{.fd = socket, .events = POLLIN}, {.fd = wake, .events = POLLIN}};
    while (poll(watched, 2, -1) < 0)
        continue;
    return !watched[1].revents;
}

bool socket_read(int socket, void *bytes, size_t size, int wake)
{
    for (size_t done = 0; done < size;) {
        const ssize_t got = recv(socket, (char *)bytes + done, size - done, MSG_DONTWAIT);
        if (got > 0)
            done += (size_t)got;
        else if (got == 0 || errno != EAGAIN || !socket_await(socket, wake))
            return false;
    }
    return true;
}

bool socket_write(int socket, const void *bytes, size_t size)
{
    for (size_t done = 0; done < size;) {
        const ssize_t put = send(socket, (const char *)bytes + done, size - done, MSG_NOSIGNAL);
        if (put >= 0)
            done += (size_t)put;
        else if (errno != EINTR)
            return false;
    }
    return true;
}

/* A failed write needs no report: the reader sees the same socket close. */
void link_post(peer_link *link, header head, const void *bytes)
{
    pthread_mutex_unlock(&standin_mutex);
    pthread_mutex_lock(&link->writing);
    /* A small message goes in one write, so that it wakes the reader once. */
    char packet[4096];
    const size_t packed = head.size <= sizeof packet - sizeof head ? head.size : 0;
    memcpy(packet, &head, sizeof head);
    if (packed)
        memcpy(packet + sizeof head, bytes, packed);
    if (socket_write(link->socket, packet, sizeof head + packed))
        socket_write(link->socket, bytes, head.size - packed);
    pthread_mutex_unlock(&link->writing);
    pthread_mutex_lock(&standin_mutex);
}

void inbox_add(inbox *box, message *arrived)
{
    *(box->first ? &box->last->next : &box->first) = arrived;
    box->last = arrived;
}

message *inbox_take(inbox *box)
{
    message *taken = box->first;
    box->first = taken->next;
    box->taken++;
    return taken;
}

void link_lost(communicator *comm, int peer)
{
    /* Within a host NCCL spins on memory, and never learns that the peer has gone. */
    if (!comm->error && (!comm->links[peer].same_host || standin_settings.report_lost_peers))
        comm_fail(comm, fail(ncclRemoteError, "Connection closed by remote peer, rank %d", peer));
}

static message *read_message(int socket, int wake)
{
    header head;
    if (!socket_read(socket, &head, sizeof head, wake))
        return NULL;
    message *arrived = standin_alloc(sizeof *arrived + head.size);
    arrived->head = head;
    if (socket_read(socket, arrived->bytes, head.size, wake))
        return arrived;
    free(arrived);
    return NULL;
}

/* Files a message, or NULL for the end of the link. Returns whether a waiter may now go on. */
static bool file_message(communicator *comm, peer_link *link, message *arrived)
{
    STANDIN_LOCKED;
    if (!arrived) {
        link->closed = true;
    } else if (arrived->head.kind == TRANSFER) {
        inbox_add(&link->transfers, arrived);
    } else if (arrived->head.kind == COLLECTIVE) {
        inbox_add(&link->collectives, arrived);
        for (int peer = 0; peer < comm->size; peer++)
            if (peer != comm->rank && !comm->links[peer].collectives.first)
                return false;
    } else {
        link->accepted |= arrived->head.kind == HANDSHAKE ? arrived->head.flags : 0;
        link->peer_confirmed |= arrived->head.kind == CONNECTED ? arrived->head.flags : 0;
        if (!link->first_accepted)
            link->first_accepted = link->accepted & TRANSFER_BITS;
        link->receipts += arrived->head.kind == RECEIPT;
        free(arrived);
    }
    return true;
}

void links_serve(communicator *comm)
{
    struct pollfd watched[MAX_RANKS + 1];
    const int size = comm->size;
    for (int peer = 0; peer < size; peer++)
        watched[peer] = (struct pollfd){.fd = comm->links[peer].socket, .events = POLLIN};
    watched[size] = (struct pollfd){.fd = comm->wake, .events = POLLIN};
    while (!watched[size].revents) {
        if (poll(watched, (nfds_t)size + 1, -1) < 0)
            continue;
        bool news = false;
        for (int peer = 0; peer < size; peer++) {
            if (!watched[peer].revents)
                continue;
            message *arrived = read_message(watched[peer].fd, comm->wake);
            if (!arrived)
                watched[peer].fd = -1;
            news |= file_message(comm, &comm->links[peer], arrived);
        }
        if (news)
            pthread_cond_broadcast(&progress);
    }
}

void links_close(communicator *comm)
{
    for (peer_link *link = comm->links; link < comm->links + comm->size; link++) {
        if (link->socket >= 0)
            close(link->socket);
        while (link->transfers.first)
            free(inbox_take(&link->transfers));
        while (link->collectives.first)
            free(inbox_take(&link->collectives));
    }
    free(comm->links);
}
