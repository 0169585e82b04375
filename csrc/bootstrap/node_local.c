#include "bootstrap/node_local.h"

#include <stdlib.h>

#include "base/hash.h"

typedef struct {
    uint64_t host;
    int32_t position;
} located_member;

static int compare_by_host(const void *left, const void *right)
{
    const located_member *a = left, *b = right;
    if (a->host != b->host)
        return a->host < b->host ? -1 : 1;
    return (a->position > b->position) - (a->position < b->position);
}

/* Lists the members host by host, and renames each host to the position of its first member. */
static void sort_by_host(located_member *list, const ost_shm_rendezvous *all, const uint64_t *hosts)
{
    for (int32_t i = 0; i < all->size; i++)
        list[i] = (located_member){hosts[i], i};
    qsort(list, (size_t)all->size, sizeof *list, compare_by_host);
    located_member first = list[0];
    for (int32_t i = 0; i < all->size; i++) {
        if (list[i].host != first.host)
            first = list[i];
        list[i].host = (uint64_t)first.position;
    }
    qsort(list, (size_t)all->size, sizeof *list, compare_by_host);
}

static void list_local_members(ost_shm_rendezvous *shm_rendezvous, const ost_shm_rendezvous *all,
                               const uint64_t *hosts)
{
    const uint64_t own = hosts[all->position];
    for (int32_t i = 0; i < all->size; i++) {
        if (i == all->position)
            shm_rendezvous->position = shm_rendezvous->size;
        if (hosts[i] == own)
            shm_rendezvous->members[shm_rendezvous->size++] = all->members[i];
    }
}

static void count_hosts(ost_node_local *node_local, const located_member *list,
                        const ost_shm_rendezvous *all)
{
    node_local->fewest = all->size;
    for (int32_t i = 0, local_rank = 0; i < all->size; i++) {
        if (list[i].position == all->position)
            node_local->host = node_local->host_count;
        if (local_rank++ == node_local->shm_rendezvous.position)
            node_local->cross_ranks[node_local->host_count] = list[i].position;
        if (i + 1 < all->size && list[i + 1].host == list[i].host)
            continue;
        node_local->fewest = local_rank < node_local->fewest ? local_rank : node_local->fewest;
        node_local->most = local_rank > node_local->most ? local_rank : node_local->most;
        node_local->host_count++;
        local_rank = 0;
    }
}

ost_status ost_node_local_find(ost_node_local *node_local, const ost_shm_rendezvous *all,
                               const uint64_t *hosts, ost_error *error)
{
    const size_t size = (size_t)all->size;
    *node_local = (ost_node_local){.cross_ranks = calloc(size, sizeof(int32_t)),
                                   .shm_rendezvous = {.peers = all->peers,
                                                      .tag = ost_hash_mix(all->tag),
                                                      .group = all->group,
                                                      .epoch = all->epoch,
                                                      .members = calloc(size, sizeof(ost_member))}};
    located_member *list = calloc(size, sizeof *list);
    const bool has_memory = list && node_local->cross_ranks && node_local->shm_rendezvous.members;
    if (has_memory) {
        list_local_members(&node_local->shm_rendezvous, all, hosts);
        sort_by_host(list, all, hosts);
        count_hosts(node_local, list, all);
    }
    free(list);
    return has_memory ? OST_OK : ost_fail_memory(error);
}

ost_status ost_node_local_connect(ost_node_local *node_local, size_t bytes, ost_error *error)
{
    ost_shm_rendezvous *shm_rendezvous = &node_local->shm_rendezvous;
    shm_rendezvous->area_bytes = bytes;
    if (shm_rendezvous->position == 0 && !shm_rendezvous->area)
        OST_TRY(ost_shm_rendezvous_create(shm_rendezvous, error));
    OST_TRY(ost_shm_rendezvous_advance(shm_rendezvous, &node_local->is_connected, error));
    return node_local->is_connected ? OST_OK : ost_peers_check(shm_rendezvous->peers, error);
}

void ost_node_local_free(ost_node_local *node_local)
{
    /* The communicator reports a failure itself, in ways that reach other hosts too. */
    ost_shm_rendezvous_leave(&node_local->shm_rendezvous, NULL);
    ost_shm_rendezvous_free(&node_local->shm_rendezvous);
    free(node_local->shm_rendezvous.members);
    free(node_local->cross_ranks);
}
