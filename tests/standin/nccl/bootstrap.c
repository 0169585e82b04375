/* Unique ids, and the rendezvous of a communicator's ranks.
 *
 * As in NCCL, the process that made an id listens until every rank has checked in, and then tells
 * each about the others. Socket names are abstract, so they leave no file. Those do not cross
 * network namespaces, so ranks in several put their sockets in the directory STANDIN_SOCKETS. */
#include "library.h"

#include <errno.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

static const char ID_PREFIX[] = "standin-nccl-";
enum { ROOT = -1, NAME_BYTES = 48 };

typedef struct {
    int rank, size, device, version;
    uint64_t ids; /* a hash of all unique ids but the first */
    char host[128];
} member;

static STANDIN_LIST(ncclUniqueId) used_ids;

/* Listens on, or connects to, the socket of `rank`. Returns -1 on failure. */
static int open_socket(const ncclUniqueId *id, int rank, bool listening)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    const char *directory = getenv("STANDIN_SOCKETS");
    const int length = snprintf(address.sun_path, sizeof address.sun_path, "%s/%.*s.%d",
                                directory ? directory : "", NAME_BYTES, id->internal, rank);
    if ((size_t)length >= sizeof address.sun_path) {
        errno = ENAMETOOLONG;
        return -1;
    }
    if (!directory)
        address.sun_path[0] = '\0';
    const socklen_t size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + (size_t)length);
    const int opened = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (opened < 0)
        return -1;
    const struct sockaddr *name = (struct sockaddr *)&address;
    if (listening ? bind(opened, name, size) || listen(opened, MAX_RANKS)
                  : connect(opened, name, size)) {
        close(opened);
        return -1;
    }
    return opened;
}

static void *serve_root(void *argument)
{
    const int listener = (int)(intptr_t)argument;
    member members[MAX_RANKS];
    int sockets[MAX_RANKS], count = 0;
    /* A disagreement about the size ends the rendezvous; the ranks then find it in the table. */
    while (!count || (count < members[0].size && members[count - 1].size == members[0].size)) {
        if ((sockets[count] = accept4(listener, NULL, NULL, SOCK_CLOEXEC)) < 0)
            break;
        if (socket_read(sockets[count], &members[count], sizeof *members, -1))
            count++;
        else
            close(sockets[count]);
    }
    close(listener);
    for (int i = 0; i < count; i++) {
        if (socket_write(sockets[i], &count, sizeof count))
            socket_write(sockets[i], members, (size_t)count * sizeof *members);
        close(sockets[i]);
    }
    return NULL;
}

/* The tail depends on the name, so that an id that lost or changed any byte is refused. */
static ncclUniqueId with_tail(ncclUniqueId id)
{
    for (size_t i = NAME_BYTES; i < sizeof id.internal; i++)
        id.internal[i] = (char)((size_t)id.internal[i % NAME_BYTES] * 31 + i);
    return id;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId)
{
    STANDIN_LOCKED;
    STANDIN_TRY(library_enter(__func__));
    ncclUniqueId id = {0};
    unsigned long long nonce;
    if (getrandom(&nonce, sizeof nonce, 0) != sizeof nonce)
        return fail(ncclSystemError, "%s: getrandom: %m", __func__);
    snprintf(id.internal, NAME_BYTES, "%s%d-%016llx", ID_PREFIX, getpid(), nonce);
    const int listener = open_socket(&id, ROOT, true);
    if (listener < 0)
        return fail(ncclSystemError, "%s: cannot listen: %m", __func__);
    pthread_detach(standin_spawn(serve_root, (void *)(intptr_t)listener));
    *uniqueId = with_tail(id);
    return ncclSuccess;
}

ncclResult_t bootstrap_claim_id(const ncclUniqueId *id)
{
    const ncclUniqueId expected = with_tail(*id);
    if (strncmp(id->internal, ID_PREFIX, strlen(ID_PREFIX)) != 0 ||
        memcmp(id, &expected, sizeof *id) != 0)
        return fail(ncclSystemError, "the unique id did not come from ncclGetUniqueId");
    STANDIN_EACH (used, used_ids)
        if (memcmp(used, id, sizeof *id) == 0)
            return refuse(ncclInvalidUsage, "a unique id is used for a second communicator");
    return ncclSuccess;
}

/* The first id serves for all ranks. Each further one must be live, and one rank uses it up. */
ncclResult_t bootstrap_claim_further_ids(const ncclUniqueId *ids, int count, int rank,
                                         uint64_t *hash)
{
    *hash = 0;
    for (int i = 1; i < count; i++) {
        STANDIN_TRY(bootstrap_claim_id(&ids[i]));
        for (size_t at = 0; at < sizeof ids[i].internal; at++)
            *hash = *hash * 31 + (unsigned char)ids[i].internal[at];
    }
    if (rank == 0 || rank >= count)
        return ncclSuccess;
    const int root = open_socket(&ids[rank], ROOT, false);
    if (root < 0)
        return fail(ncclRemoteError, "init: cannot reach the maker of unique id %d", rank);
    socket_write(root, &(member){.size = 1}, sizeof(member));
    close(root);
    return ncclSuccess;
}

static ncclResult_t check_members(communicator *comm, const member *self, const member *members,
                                  int count)
{
    STANDIN_LOCKED;
    STANDIN_PUSH(used_ids, comm->id);
    for (const member *one = members; one < members + count; one++) {
        if (one->size != comm->size)
            return refuse(ncclInvalidUsage,
                          "init mismatch: rank %d expects %d ranks, rank %d expects %d", comm->rank,
                          comm->size, one->rank, one->size);
        if (one->version != self->version)
            return fail(ncclInvalidUsage,
                        "Mismatched NCCL version detected : rank %d version %d rank %d version %d",
                        one->rank, one->version, comm->rank, self->version);
        if (one->ids != self->ids)
            return refuse(ncclInvalidUsage, "init mismatch: ranks %d and %d have different ids",
                          comm->rank, one->rank);
        for (const member *other = members; other < one; other++) {
            if (other->rank == one->rank)
                return refuse(ncclInvalidUsage, "init mismatch: rank %d came twice", one->rank);
            if (other->device == one->device && strcmp(other->host, one->host) == 0)
                return fail(ncclInvalidUsage,
                            "Duplicate GPU detected : rank %d and rank %d both on CUDA device %d",
                            other->rank, one->rank, one->device);
        }
        comm->links[one->rank].same_host = strcmp(one->host, self->host) == 0;
    }
    return ncclSuccess;
}

static ncclResult_t unreachable(const char *whom)
{
    STANDIN_LOCKED;
    return fail(ncclRemoteError, "init: cannot reach %s", whom);
}

static char host_id[sizeof((member *)0)->host];

static void read_host_id(void)
{
    const char *given = getenv("NCCL_HOSTID");
    if (given)
        snprintf(host_id, sizeof host_id, "%s", given);
    else
        gethostname(host_id, sizeof host_id);
}

static ncclResult_t check_in(communicator *comm)
{
    /* NCCL reads the variable once. */
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_host_id);
    member self = {comm->rank, comm->size, comm->device, STANDIN_NCCL_VERSION, comm->ids, ""},
           members[MAX_RANKS];
    memcpy(self.host, host_id, sizeof host_id);

    const int root = open_socket(&comm->id, ROOT, false);
    if (root < 0)
        return unreachable("the maker of the unique id; it has gone, or the id has been used");
    int count;
    const bool answered = socket_write(root, &self, sizeof self) &&
                          socket_read(root, &count, sizeof count, comm->wake) &&
                          socket_read(root, members, (size_t)count * sizeof *members, comm->wake);
    close(root);
    return answered ? check_members(comm, &self, members, count)
                    : unreachable("the maker of the unique id");
}

static void keep_socket(communicator *comm, int peer, int connected)
{
    STANDIN_LOCKED;
    comm->links[peer].socket = connected;
}

static ncclResult_t join_peers(communicator *comm, int listener)
{
    for (int peer = 0; peer < comm->rank; peer++) {
        const int connected = open_socket(&comm->id, peer, false);
        keep_socket(comm, peer, connected);
        if (connected < 0 || !socket_write(connected, &comm->rank, sizeof comm->rank))
            return unreachable("a peer");
    }
    for (int missing = comm->size - 1 - comm->rank; missing > 0; missing--) {
        const int accepted =
            socket_await(listener, comm->wake) ? accept4(listener, NULL, NULL, SOCK_CLOEXEC) : -1;
        int peer;
        if (accepted < 0)
            return unreachable("a peer");
        if (!socket_read(accepted, &peer, sizeof peer, comm->wake)) {
            close(accepted);
            return unreachable("a peer");
        }
        keep_socket(comm, peer, accepted);
    }
    return ncclSuccess;
}

ncclResult_t bootstrap_connect(communicator *comm)
{
    /* If the name is taken, this rank has come twice: checking in tells everyone. */
    const int listener = open_socket(&comm->id, comm->rank, true);
    ncclResult_t result = check_in(comm);
    if (listener < 0)
        return result ? result : unreachable("the peers, for want of a socket");
    if (!result)
        result = join_peers(comm, listener);
    close(listener);
    return result;
}
