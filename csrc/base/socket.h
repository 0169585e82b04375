/* Abstract Unix sockets that carry whole messages, each with at most one descriptor, between
 * processes of one user. None of these blocks. They return -1 with errno set on failure. */
#ifndef OST_BASE_SOCKET_H
#define OST_BASE_SOCKET_H

#include <sys/types.h>

enum { OST_SOCKET_NAME_BYTES = 100, OST_DESCRIPTOR_LOST = -2 };

/* Raises the soft limit of open files by `count`, as far as the hard limit allows, if that many
 * sockets would take more than a quarter of it. */
void ost_socket_make_room(size_t count);

int ost_socket_listen(const char *name);
/* These two fail with EPERM if the other end belongs to another user. */
int ost_socket_connect(const char *name);
int ost_socket_accept(int listener);

/* `descriptor` is -1 for none. ETOOMANYREFS lasts until this user's processes have received some
 * of the descriptors that are in flight. */
int ost_socket_send(int socket, const void *message, size_t bytes, int descriptor);
/* The message's length, or 0 once the other end has closed and all it sent has been read.
 * `descriptor` is OST_DESCRIPTOR_LOST if there was no room for it. */
ssize_t ost_socket_receive(int socket, void *message, size_t capacity, int *descriptor);

#endif
