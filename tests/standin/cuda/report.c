/* Violations, counters and planted errors, and the calls by which tests reach them. */
#include "driver.h"

#include <stdarg.h>
#include <unistd.h>

typedef struct {
    char name[48];
    long value;
    int planted, repeats;
} counter;

static STANDIN_LIST(counter) counters;
static char violations[65536];

void standin_violation(const char *format, ...)
{
    char line[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    fprintf(stderr, "stand-in violation in process %d: %s\n", getpid(), line);
    const size_t used = strlen(violations);
    snprintf(violations + used, sizeof violations - used, "%s\n", line);
}

static counter *counter_named(const char *name)
{
    STANDIN_EACH (entry, counters)
        if (strcmp(entry->name, name) == 0)
            return entry;
    counter fresh = {0};
    snprintf(fresh.name, sizeof fresh.name, "%s", name);
    STANDIN_PUSH(counters, fresh);
    return &counters.items[counters.count - 1];
}

void standin_count(const char *name, long change)
{
    counter_named(name)->value += change;
}

int standin_enter(const char *name)
{
    counter *entry = counter_named(name);
    const int planted = entry->planted;
    entry->value++;
    if (planted && entry->repeats-- == 0)
        entry->planted = 0;
    return planted;
}

#pragma GCC visibility push(default)

void standin_plant_error(const char *call, int result, int times)
{
    STANDIN_LOCKED;
    counter_named(call)->planted = result;
    counter_named(call)->repeats = times - 1;
}

/* One violation a line. */
void standin_read_violations(char *text, size_t size, int clear)
{
    STANDIN_LOCKED;
    snprintf(text, size, "%s", violations);
    if (clear)
        violations[0] = '\0';
}

/* One "name value" a line. */
void standin_read_counters(char *text, size_t size)
{
    STANDIN_LOCKED;
    size_t used = 0;
    STANDIN_EACH (entry, counters)
        if (used < size)
            used +=
                (size_t)snprintf(text + used, size - used, "%s %ld\n", entry->name, entry->value);
}

/* Two host functions for cuLaunchHostFunc. */
void standin_sleep(void *microseconds)
{
    usleep((useconds_t)(uintptr_t)microseconds);
}

void standin_await_close(void *pipe_end)
{
    char byte;
    while (read((int)(intptr_t)pipe_end, &byte, 1) > 0)
        continue;
    close((int)(intptr_t)pipe_end);
}

#pragma GCC visibility pop
