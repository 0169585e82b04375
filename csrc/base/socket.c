#include "base/socket.h"

#include <errno.h>
#include <stddef.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { FLAGS = SOCK_CLOEXEC | SOCK_NONBLOCK };

typedef union {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
} one_descriptor;

static socklen_t abstract_address(const char *name, struct sockaddr_un *address)
{
    const size_t length = strnlen(name, OST_SOCKET_NAME_BYTES);
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    memcpy(address->sun_path + 1, name, length);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length);
}

static int close_and_fail(int socket, int code)
{
    close(socket);
    errno = code;
    return -1;
}

/* Abstract names have no permissions, so anyone on the host could be at the other end. */
static int require_same_user(int socket)
{
    struct ucred peer;
    socklen_t length = sizeof peer;
    if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &length) < 0)
        return close_and_fail(socket, errno);
    return peer.uid == geteuid() ? socket : close_and_fail(socket, EPERM);
}

void ost_socket_make_room(size_t count)
{
    struct rlimit limit;
    /* A small job leaves the limit alone: select() cannot take descriptors from 1024 up. */
    if (getrlimit(RLIMIT_NOFILE, &limit) < 0 || count <= limit.rlim_cur / 4)
        return;
    const rlim_t wanted = limit.rlim_cur + count;
    limit.rlim_cur = wanted < limit.rlim_max ? wanted : limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
}

int ost_socket_listen(const char *name)
{
    struct sockaddr_un address;
    const socklen_t length = abstract_address(name, &address);
    const int listener = socket(AF_UNIX, SOCK_SEQPACKET | FLAGS, 0);
    if (listener >= 0 && (bind(listener, (struct sockaddr *)&address, length) < 0 ||
                          listen(listener, SOMAXCONN) < 0))
        return close_and_fail(listener, errno);
    return listener;
}

int ost_socket_connect(const char *name)
{
    struct sockaddr_un address;
    const socklen_t length = abstract_address(name, &address);
    const int connection = socket(AF_UNIX, SOCK_SEQPACKET | FLAGS, 0);
    if (connection < 0)
        return -1;
    if (connect(connection, (struct sockaddr *)&address, length) < 0)
        return close_and_fail(connection, errno);
    return require_same_user(connection);
}

int ost_socket_accept(int listener)
{
    const int connection = accept4(listener, NULL, NULL, FLAGS);
    return connection < 0 ? -1 : require_same_user(connection);
}

int ost_socket_send(int socket, const void *message, size_t bytes, int descriptor)
{
    struct iovec content = {.iov_base = (void *)message, .iov_len = bytes};
    struct msghdr header = {.msg_iov = &content, .msg_iovlen = 1};
    one_descriptor control = {.bytes = {0}};
    if (descriptor >= 0) {
        control.header.cmsg_len = CMSG_LEN(sizeof descriptor);
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(&control.header), &descriptor, sizeof descriptor);
        header.msg_control = &control;
        header.msg_controllen = sizeof control;
    }
    return sendmsg(socket, &header, MSG_NOSIGNAL) < 0 ? -1 : 0;
}

ssize_t ost_socket_receive(int socket, void *message, size_t capacity, int *descriptor)
{
    struct iovec content = {.iov_base = message, .iov_len = capacity};
    one_descriptor control = {.bytes = {0}};
    struct msghdr header = {.msg_iov = &content,
                            .msg_iovlen = 1,
                            .msg_control = &control,
                            .msg_controllen = sizeof control};
    *descriptor = -1;
    /* A peer that closed with messages unread causes one ECONNRESET, ahead of what it had sent. */
    ssize_t length = recvmsg(socket, &header, MSG_CMSG_CLOEXEC);
    if (length < 0 && errno == ECONNRESET)
        length = recvmsg(socket, &header, MSG_CMSG_CLOEXEC);
    if (length <= 0)
        return length;
    if (header.msg_flags & MSG_CTRUNC)
        *descriptor = OST_DESCRIPTOR_LOST;
    else if (header.msg_controllen)
        memcpy(descriptor, CMSG_DATA(&control.header), sizeof *descriptor);
    return length;
}
