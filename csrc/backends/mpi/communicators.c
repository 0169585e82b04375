#include "backends/mpi/communicators.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/random.h>

#include "base/clock.h"
#include "base/hash.h"

static const uint64_t NO_ID = UINT64_MAX;

/* One member's part in a round of connecting, and then the combination of all members' parts. */
typedef struct {
    /* The minimum counts. */
    uint64_t wish, new_id;
    uint64_t next_candidate; /* the id of the communicator that the next round decides on */
    /* The sum counts. These describe this round's candidate. */
    uint64_t retired, busy, digest;
} ballot;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static ost_mpi_comm *retired;

static uint64_t draw_id(const ost_transport_params *params)
{
    /* Session ids repeat from job to job, and a retired communicator outlives its job. */
    uint64_t id;
    if (getrandom(&id, sizeof id, GRND_NONBLOCK) != sizeof id)
        id = ost_hash_add(params->session_id, (uint64_t)ost_now());
    return id >> 1U | 1U;
}

ost_mpi_comm *ost_mpi_comm_new(const ost_transport_params *params)
{
    ost_mpi_comm *comm = calloc(1, sizeof *comm + (size_t)params->size * sizeof(int));
    if (!comm)
        return NULL;
    comm->world = ost_mpi_constant.world;
    comm->id = params->position == 0 ? draw_id(params) : NO_ID;
    comm->size = params->size;
    comm->position = params->position;
    /* Communicators that are made at the same time need different tags. Tag 0 is the OOB
     * channel's. */
    comm->tag = 1 + (int)((params->session_id >> 1U) % (uint64_t)ost_mpi_constant.highest_tag);
    for (int32_t member = 0; member < params->size; member++)
        comm->ranks[member] = params->members[member].rank;
    return comm;
}

void ost_mpi_comm_retire(ost_mpi_comm *comm)
{
    if (!comm->handle) {
        free(comm);
        return;
    }
    pthread_mutex_lock(&lock);
    comm->next = retired;
    retired = comm;
    pthread_mutex_unlock(&lock);
}

static uint64_t smaller(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static void combine(ballot *total, const ballot *part)
{
    total->wish = smaller(total->wish, part->wish);
    total->new_id = smaller(total->new_id, part->new_id);
    total->next_candidate = smaller(total->next_candidate, part->next_candidate);
    total->retired += part->retired;
    total->busy += part->busy;
    total->digest += part->digest;
}

static int transfer(const ost_mpi_comm *comm, bool sends, ballot *data, int member)
{
    return ost_mpi->transfer(comm->world, sends, data, sizeof *data, comm->ranks[member],
                             comm->tag);
}

/* An all-reduce along a binary tree. It uses `world`, so that it can free communicators even when
 * MPI could not make another. */
static int tally(const ost_mpi_comm *comm, ballot *total)
{
    const int parent = (comm->position - 1) / 2, first_child = 2 * comm->position + 1;
    const int end = first_child + 2 < comm->size ? first_child + 2 : comm->size;
    int code = 0;
    for (int child = first_child; code == 0 && child < end; child++) {
        ballot part;
        if ((code = transfer(comm, false, &part, child)) == 0)
            combine(total, &part);
    }
    if (code == 0 && comm->position > 0 && (code = transfer(comm, true, total, parent)) == 0)
        code = transfer(comm, false, total, parent);
    for (int child = first_child; code == 0 && child < end; child++)
        code = transfer(comm, true, total, child);
    return code;
}

static bool contains(const ost_mpi_comm *outer, const ost_mpi_comm *inner)
{
    /* Each search starts where the last one ended, as ranks mostly come in the same order. */
    for (int member = 0, at = 0; member < inner->size; member++)
        for (int tried = 1; outer->ranks[at] != inner->ranks[member]; at = (at + 1) % outer->size)
            if (tried++ == outer->size)
                return false;
    return true;
}

/* Candidates come up in the order of their ids, each proposed by its first member. */
static ballot vote(const ost_mpi_comm *comm, bool wish, uint64_t candidate)
{
    ballot own = {.wish = wish, .new_id = comm->id, .next_candidate = NO_ID};
    pthread_mutex_lock(&lock);
    for (const ost_mpi_comm *each = retired; each; each = each->next) {
        if (each->id == candidate) {
            own.retired = 1;
            own.busy = each->is_busy;
            own.digest = each->digest;
        } else if (each->position == 0 && each->id > candidate && each->id < own.next_candidate &&
                   contains(comm, each)) {
            own.next_candidate = each->id;
        }
    }
    pthread_mutex_unlock(&lock);
    return own;
}

/* Another thread may have settled the candidate meanwhile, with the same result. */
static void settle(uint64_t candidate, const ballot *total)
{
    pthread_mutex_lock(&lock);
    ost_mpi_comm **place = &retired;
    while (*place && (*place)->id != candidate)
        place = &(*place)->next;
    ost_mpi_comm *found = *place;
    const bool is_retired_by_all = found && total->retired == (uint64_t)found->size;
    if (is_retired_by_all)
        *place = found->next;
    pthread_mutex_unlock(&lock);
    if (!is_retired_by_all)
        return;
    /* Otherwise a message may be left over, so MPI's communicator stays for good. */
    if (total->busy == 0 && total->digest == 0)
        ost_mpi->destroy(found->handle);
    free(found);
}

int ost_mpi_comm_connect(ost_mpi_comm *comm, bool *wish)
{
    ballot total;
    for (uint64_t candidate = 0; candidate != NO_ID; candidate = total.next_candidate) {
        total = vote(comm, *wish, candidate);
        const int code = tally(comm, &total);
        if (code != 0)
            return code;
        settle(candidate, &total);
    }
    *wish = total.wish;
    comm->id = total.new_id;
    ost_mpi_handle made;
    const int code = ost_mpi->create(comm->world, comm->ranks, comm->size, comm->tag, &made);
    comm->handle = code == 0 ? made : 0;
    return code;
}
