/* Reads ncclConfig_t as the played version would, and keeps what it got for tests. */
#include "library.h"

#include <limits.h>

typedef struct {
    const char *name;
    size_t offset, size;
    int minor; /* of the release that added it */
} field;

#define FIELD(name, minor) \
    {#name, offsetof(ncclConfig_t, name), sizeof(((ncclConfig_t *)0)->name), minor}
static const field fields[] = {
    FIELD(blocking, 14),
    FIELD(cgaClusterSize, 17),
    FIELD(minCTAs, 17),
    FIELD(maxCTAs, 17),
    FIELD(netName, 17),
    FIELD(splitShare, 18),
    FIELD(trafficClass, 26),
    FIELD(commName, 27),
    FIELD(collnetEnable, 27),
    FIELD(CTAPolicy, 27),
    FIELD(shrinkShare, 27),
    FIELD(nvlsCTAs, 27),
    FIELD(nChannelsPerNetPeer, 28),
    FIELD(nvlinkCentricSched, 28),
#if NCCL_MINOR >= 30
    FIELD(graphUsageMode, 29),
    FIELD(numRmaCtx, 29),
    FIELD(maxP2pPeers, 30),
    FIELD(graphStreamOrdering, 30),
#endif
#if NCCL_MINOR >= 32
    FIELD(launchOrderImplicit, 31),
    FIELD(numRmaSig, 31),
    FIELD(rmaEagerInit, 31),
    FIELD(hostCftMode, 31),
    FIELD(nvlsHostMode, 32),
#endif
};

/* One line for each communicator, of tab-separated "name=value". */
static char received[65536];

static void record_field(const char *name, const char *value)
{
    const size_t used = strlen(received);
    snprintf(received + used, sizeof received - used, "%s=%s\t", name, value);
}

static ncclResult_t read_field(const field *entry, const ncclConfig_t *given, ncclConfig_t *config)
{
    const bool declared = given->version >= (unsigned)NCCL_VERSION(2, entry->minor, 0);
    /* The last four bytes of an older struct may be padding. */
    if (entry->offset + entry->size > given->size ||
        (!declared && entry->offset + sizeof(int) == given->size))
        return ncclSuccess;
    const char *source = (const char *)given + entry->offset;
    char *target = (char *)config + entry->offset;
    if (memcmp(source, target, entry->size) == 0)
        return ncclSuccess;
    if (!declared || !SINCE(entry->minor))
        return refuse(ncclInvalidArgument,
                      "ncclConfig_t: %s needs 2.%d and would be ignored in silence; the library is "
                      "%d and the struct %u",
                      entry->name, entry->minor, STANDIN_NCCL_VERSION, given->version);
    memcpy(target, source, entry->size);
    char number[16];
    if (entry->size == sizeof(int))
        snprintf(number, sizeof number, "%d", *(const int *)source);
    record_field(entry->name, entry->size == sizeof(int) ? number : *(const char *const *)source);
    return ncclSuccess;
}

static ncclResult_t read_fields(const ncclConfig_t *given, ncclConfig_t *config)
{
    if (given->magic != 0xcafebeef)
        return refuse(ncclInvalidArgument,
                      "ncclConfig_t: bad magic %#x; it was not made by NCCL_CONFIG_INITIALIZER",
                      given->magic);
    if (given->version < NCCL_VERSION(2, 14, 0) || given->version >= NCCL_VERSION(3, 0, 0))
        return refuse(ncclInvalidArgument, "ncclConfig_t: bad version %u", given->version);
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++) {
        const bool declared = given->version >= (unsigned)NCCL_VERSION(2, fields[i].minor, 0);
        if (given->size % sizeof(size_t) ||
            (declared && given->size < fields[i].offset + fields[i].size))
            return refuse(ncclInvalidArgument, "ncclConfig_t: size %zu does not fit version %u",
                          given->size, given->version);
        STANDIN_TRY(read_field(&fields[i], given, config));
    }
    return ncclSuccess;
}

static bool outside(int value, int low, int high)
{
    return value != NCCL_CONFIG_UNDEF_INT && (value < low || value > high);
}

ncclResult_t config_read(const ncclConfig_t *given, bool *blocking)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    const size_t used = strlen(received);
    const ncclResult_t result = given ? read_fields(given, &config) : ncclSuccess;
    if (result) {
        received[used] = '\0';
        return result;
    }
    strncat(received, "\n", sizeof received - strlen(received) - 1);

    /* Before 2.17 the field has no value for "unset". */
    if (outside(config.blocking, 0, 1) ||
        (!SINCE(17) && given && config.blocking == NCCL_CONFIG_UNDEF_INT))
        return fail(ncclInvalidArgument, "Invalid config blocking attribute value %d",
                    config.blocking);
    if (outside(config.cgaClusterSize, 0, INT_MAX))
        return fail(ncclInvalidArgument, "Invalid config cgaClusterSize attribute value %d",
                    config.cgaClusterSize);
    /* As in NCCL, an unset maxCTAs is below any minCTAs. */
    if (outside(config.minCTAs, 1, config.maxCTAs) || outside(config.maxCTAs, 1, INT_MAX))
        return fail(ncclInvalidArgument, "Invalid config min/max channels attribute value %d/%d",
                    config.minCTAs, config.maxCTAs);
    if (outside(config.splitShare, 0, 1))
        return fail(ncclInvalidArgument, "Invalid config splitShare attribute value %d",
                    config.splitShare);

    const char *forced = getenv("NCCL_COMM_BLOCKING");
    *blocking = forced && *forced ? strcmp(forced, "0") != 0 : config.blocking != 0;
    return ncclSuccess;
}

__attribute__((visibility("default"))) void standin_read_configs(char *text, size_t size)
{
    STANDIN_LOCKED;
    snprintf(text, size, "%s", received);
}
