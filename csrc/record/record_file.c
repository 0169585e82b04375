#include "record/record_file.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/hash.h"
#include "record/fingerprint.h"

/* A thread that has waited this long is listed in `blocked_threads`. */
static const int64_t BLOCKED_THREAD_DELAY = 300 * OST_MILLISECOND;

typedef struct {
    int32_t count;
    ost_site sites[OST_RECORDED_CALLS];
} written_sites;

typedef struct {
    FILE *file;
    written_sites *written;
    const ost_record *record;
    ost_tick_scale scale;
    int64_t clock_offset; /* turns ost_now's times into those of the calendar */
} writer;

static void put_string(const writer *out, const char *text)
{
    putc('"', out->file);
    for (const char *at = text; *at; at++) {
        if ((unsigned char)*at < ' ' || *at == '"' || *at == '\\')
            fprintf(out->file, "\\u%04x", *at);
        else
            putc(*at, out->file);
    }
    putc('"', out->file);
}

static void put_text(const writer *out, const char *key, const char *text)
{
    fprintf(out->file, ", \"%s\": ", key);
    put_string(out, text);
}

static void put_number(const writer *out, const char *key, int64_t number)
{
    fprintf(out->file, ", \"%s\": %" PRId64, key, number);
}

static void put_flag(const writer *out, const char *key, bool flag)
{
    if (flag)
        fprintf(out->file, ", \"%s\": true", key);
}

static void put_ranks(const writer *out, const char *key, const int32_t *ranks, int32_t count)
{
    fprintf(out->file, ", \"%s\": [", key);
    for (int32_t i = 0; i < count; i++)
        fprintf(out->file, "%s%d", i ? ", " : "", ranks[i]);
    putc(']', out->file);
}

static void put_header(const writer *out, const ost_identity *identity, const char *occasion)
{
    fprintf(out->file,
            "{\"format\": \"orthostrat-record\", \"version\": 1, \"job\": \"%016" PRIx64 "\"",
            identity->job);
    put_number(out, "rank", identity->rank);
    put_number(out, "world_size", identity->size);
    put_text(out, "host", identity->host);
    put_number(out, "pid", identity->pid);
    char coordinates[192] = "";
    ost_fingerprint_describe_rank(out->record, identity->rank, coordinates, sizeof coordinates);
    put_text(out, "coordinates", coordinates);
    ost_strategy_position place;
    put_text(out, "strategy",
             ost_seqlock_read(&out->record->place, &place) ? place.fingerprint.text : "");
    put_number(out, "joined", out->clock_offset + identity->joined_at.time);
    put_number(out, "written", out->clock_offset + ost_now());
    put_text(out, "occasion", occasion);
    fputs("}\n", out->file);
}

static void put_failure(const writer *out)
{
    ost_recorded_failure failure;
    if (!ost_seqlock_read(&out->record->failure, &failure))
        return;
    fputs("{\"line\": \"failure\"", out->file);
    put_number(out, "time", out->clock_offset + failure.site.at);
    put_text(out, "message", failure.error.message);
    put_ranks(out, "culprits", failure.error.culprits, failure.error.culprit_count);
    /* Written even if false, which tells a reader that the next two keys are there. */
    fprintf(out->file, ", \"mismatch\": %s",
            failure.error.status == OST_ERR_MISMATCH ? "true" : "false");
    char call[192] = "";
    if (failure.site.number)
        ost_call_describe(&failure.site.call, call, sizeof call);
    put_text(out, "call", call);
    put_number(out, "number", (int64_t)failure.site.number);
    put_flag(out, "recovered", !out->record->unrecovered_failure);
    fputs("}\n", out->file);
}

/* Leaves its object open. */
static void put_source_line(const writer *out, bool is_first, const char *path, uint32_t number)
{
    fputs(is_first ? "{\"file\": " : ", {\"file\": ", out->file);
    put_string(out, path);
    put_number(out, "number", number);
}

static void put_stack(const writer *out)
{
    ost_stack stack;
    if (!ost_record_read_stack(out->record, &stack))
        return;
    char text[OST_STACK_TEXT_BYTES] = "";
    ost_stack_describe(&stack, text, sizeof text);
    fputs("{\"line\": \"stack\"", out->file);
    put_number(out, "time", out->clock_offset + stack.taken_at);
    put_text(out, "text", text);
    fputs(", \"frames\": [", out->file);
    for (int32_t i = 0; i < stack.depth; i++) {
        put_source_line(out, i == 0, stack.frames[i].path, stack.frames[i].line);
        put_text(out, "function", stack.frames[i].function);
        putc('}', out->file);
    }
    fputs("]}\n", out->file);
}

/* Returns the site's number in this file, from 1. Writes the site unless an earlier call had it. */
static int64_t put_site(const writer *out, ost_site site)
{
    written_sites *written = out->written;
    for (int32_t i = 0; i < written->count; i++)
        if (written->sites[i] == site)
            return i + 1;
    written->sites[written->count++] = site;
    const ost_lines *lines = &out->record->lines;
    char text[OST_SITE_TEXT_BYTES] = "";
    ost_site_describe(lines, site, "", text, sizeof text);
    fputs("{\"line\": \"site\"", out->file);
    put_number(out, "site", written->count);
    put_text(out, "text", text);
    fputs(", \"lines\": [", out->file);
    const char *path;
    for (uint32_t which = 0, number;
         which < OST_SITE_USER_LINES && (number = ost_site_line(lines, site, which, &path));
         which++) {
        put_source_line(out, which == 0, path, number);
        putc('}', out->file);
    }
    fputs("]}\n", out->file);
    return written->count;
}

static void put_link(const writer *out, uint32_t place)
{
    const ost_link_slot *slot = &out->record->links[place];
    ost_link_description link;
    if (!ost_seqlock_read(&slot->description, &link))
        return;
    fprintf(out->file, "{\"line\": \"link\", \"id\": \"%016" PRIx64 "/%" PRIu64 "\"", link.tag,
            link.epoch);
    put_number(out, "link", link.serial);
    put_text(out, "group", link.label);
    put_number(out, "size", link.size);
    const int32_t listed = (int32_t)OST_LENGTH(link.ranks);
    put_ranks(out, "ranks", link.ranks, link.size < listed ? link.size : listed);
    put_number(out, "step", link.step);
    put_number(out, "calls", (int64_t)slot->calls[0]);
    put_number(out, "receives", (int64_t)slot->calls[1]);
    put_flag(out, "pair", link.pairwise);
    put_flag(out, "device", link.on_device);
    fputs("}\n", out->file);
}

/* Whether the call's lane has long been stalled with no thread waiting for it. That cannot be known
 * for a call on a device. */
static bool is_in_background(const ost_record *record, const ost_recorded_call *call)
{
    ost_link_description link;
    if (call->ended_at || !ost_record_read_link(record, call->link, &link) || link.on_device)
        return false;
    const bool sends = link.pairwise && !(call->flags & OST_RECORDED_RECEIVE);
    uint32_t awaited_stalls = 0;
    for (size_t i = 0; i < OST_BLOCKED_THREADS; i++)
        awaited_stalls |= record->blocked_threads[i];
    for (int32_t slot = 0; slot < OST_STALLS; slot++) {
        const int64_t looked_at = record->stalls[slot].looked_at;
        ost_stall stall;
        if (looked_at && ost_seqlock_read(&record->stalls[slot].stall, &stall) &&
            stall.tag == link.tag && stall.peer_lane == sends)
            return looked_at - stall.since > BLOCKED_THREAD_DELAY &&
                   !(awaited_stalls >> slot & 1U) && !(stall.is_ordered && awaited_stalls);
    }
    return false;
}

/* Equal for calls that agree in all that their text shows, and for a send and its receive. */
static uint64_t signature_of(const ost_call *call)
{
    const bool pairwise = ost_rules[call->method].pairwise;
    char text[192] = "";
    if (pairwise)
        ost_text_append(text, sizeof text, "%" PRIu64 " %u %" PRIu32 " %" PRIu32,
                        (uint64_t)call->count, (unsigned)call->type, call->element_size,
                        call->type_tag);
    else
        ost_call_describe(call, text, sizeof text);
    return ost_hash_bytes(text, strlen(text));
}

static void put_call(const writer *out, uint64_t ordinal)
{
    ost_recorded_call call;
    if (!ost_record_read_call(out->record, ordinal, &call))
        return;
    char text[192] = "";
    ost_call_describe(&call.call, text, sizeof text);
    const int64_t site = call.site ? put_site(out, call.site) : 0;
    fputs("{\"line\": \"call\"", out->file);
    put_text(out, "call", text);
    fprintf(out->file, ", \"signature\": \"%016" PRIx64 "\"", signature_of(&call.call));
    if (site)
        put_number(out, "site", site);
    put_number(out, "link", call.link);
    put_number(out, "number", (int64_t)call.number);
    put_number(out, "began", out->clock_offset + ost_ticks_to_time(&out->scale, call.began_at));
    if (call.ended_at)
        put_number(out, "ended", out->clock_offset + ost_ticks_to_time(&out->scale, call.ended_at));
    put_flag(out, "uneven", call.call.flags & OST_CALL_UNEVEN);
    put_flag(out, "receive", call.flags & OST_RECORDED_RECEIVE);
    put_flag(out, "check", call.flags & OST_RECORDED_CHECK);
    put_flag(out, "failed", call.flags & OST_RECORDED_FAILED);
    put_flag(out, "background", is_in_background(out->record, &call));
    fputs("}\n", out->file);
}

static void put_all(const writer *out, const ost_identity *identity, const char *occasion)
{
    const uint64_t last = out->record->posted;
    put_header(out, identity, occasion);
    put_failure(out);
    put_stack(out);
    for (uint32_t place = 1; place < OST_LISTED_LINKS; place++)
        put_link(out, place);
    /* Newest first, so that a file that is cut short keeps what matters most. */
    for (uint64_t ordinal = last; ordinal > 0 && last - ordinal < OST_RECORDED_CALLS; ordinal--)
        put_call(out, ordinal);
    fputs("{\"line\": \"end\"}\n", out->file);
}

bool ost_record_write(const ost_record *record, const char *folder, const char *occasion,
                      char path[PATH_MAX])
{
    ost_identity identity = {0};
    ost_seqlock_read(&record->identity, &identity);
    char temporary[PATH_MAX + 32];
    if (snprintf(path, PATH_MAX, "%s/rank%d-%08" PRIx32 "-%d.jsonl", folder, identity.rank,
                 (uint32_t)identity.job, identity.pid) >= PATH_MAX) {
        errno = ENAMETOOLONG;
        return false;
    }
    snprintf(temporary, sizeof temporary, "%s.%ld.draft", path, syscall(SYS_gettid));
    struct timespec today;
    clock_gettime(CLOCK_REALTIME, &today);
    const int64_t clock_offset = today.tv_sec * OST_SECOND + today.tv_nsec - ost_now();
    const writer out = {.file = fopen(temporary, "wxe"),
                        .written = &(written_sites){0},
                        .record = record,
                        .scale = ost_record_scale(record),
                        .clock_offset = clock_offset};
    if (!out.file)
        return false;
    struct stat earlier;
    if (stat(path, &earlier) == 0)
        fchmod(fileno(out.file), earlier.st_mode & ALLPERMS);
    put_all(&out, &identity, occasion);
    const bool is_whole = !ferror(out.file);
    if (fclose(out.file) == 0 && is_whole && rename(temporary, path) == 0)
        return true;
    const int reason = errno;
    unlink(temporary);
    errno = reason;
    return false;
}
