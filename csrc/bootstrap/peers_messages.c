/* Control messages to and from the node-local peers, and the epochs that they report. */
#include <stdlib.h>

#include "bootstrap/peers_state.h"

bool ost_peers_send(ost_peers *peers, int32_t rank, ost_control_message control, int descriptor)
{
    take_lock();
    const connection *to = peers->of[rank].outgoing;
    const bool sent = to && to->socket >= 0 &&
                      ost_peers_send_message(peers, to, CONTROL, control, descriptor) == 0;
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
    ost_peers_receive_all(peers);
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
        ost_peers_record_errno(peers, "record a group's end");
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
    ost_peers_record_report(peers, (ost_control_message){group, epoch}, reporter, cause);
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
