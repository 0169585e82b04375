#include "backends/nccl/options.h"

#include <ctype.h>
#include <inttypes.h>
#include <limits.h>
#include <stdbool.h>
#include <string.h>

#include "backends/nccl/library.h"

enum { UNSET = OST_NCCL_CONFIG_UNSET, COMM_NAME_SINCE = 22700 };

typedef struct {
    const char *name;
    int since;
    size_t offset;     /* in ost_nccl_options */
    size_t text_bytes; /* 0 for a number */
} field;

#define NUMBER(name, since) {#name, since, offsetof(ost_nccl_options, numbers.name), 0}
#define TEXT(name, since, member) \
    {#name, since, offsetof(ost_nccl_options, member), sizeof(((ost_nccl_options *)0)->member)}

static const field FIELDS[] = {
    NUMBER(blocking, 21400),
    NUMBER(cgaClusterSize, 21700),
    NUMBER(minCTAs, 21700),
    NUMBER(maxCTAs, 21700),
    TEXT(netName, 21700, net_name),
    NUMBER(splitShare, 21800),
    NUMBER(trafficClass, 22600),
    TEXT(commName, COMM_NAME_SINCE, comm_name),
    NUMBER(collnetEnable, 22700),
    NUMBER(CTAPolicy, 22700),
    NUMBER(shrinkShare, 22700),
    NUMBER(nvlsCTAs, 22700),
    NUMBER(nChannelsPerNetPeer, 22800),
    NUMBER(nvlinkCentricSched, 22800),
    NUMBER(graphUsageMode, 22900),
    NUMBER(numRmaCtx, 22900),
    NUMBER(maxP2pPeers, 23000),
    NUMBER(graphStreamOrdering, 23005),
    NUMBER(launchOrderImplicit, 23100),
    NUMBER(numRmaSig, 23100),
    NUMBER(rmaEagerInit, 23100),
    NUMBER(hostCftMode, 23100),
    NUMBER(nvlsHostMode, 23200),
};

static void set_number(ost_nccl_options *options, const field *which, int number)
{
    memcpy((char *)options + which->offset, &number, sizeof number);
}

static bool is_set(const ost_nccl_options *options, const field *which)
{
    const char *value = (const char *)options + which->offset;
    return which->text_bytes ? *value != '\0' : memcmp(value, &(int){UNSET}, sizeof(int)) != 0;
}

void ost_nccl_options_init(ost_nccl_options *options)
{
    memset(options, 0, sizeof *options);
    for (size_t i = 0; i < OST_LENGTH(FIELDS); i++)
        if (!FIELDS[i].text_bytes)
            set_number(options, &FIELDS[i], UNSET);
}

static bool is_spelling_of(const char *given, const char *name)
{
    for (; *given; given++)
        if (*given != '_' && tolower((unsigned char)*given) != tolower((unsigned char)*name++))
            return false;
    return *name == '\0';
}

static ost_status set_field(ost_nccl_options *options, const field *which, int64_t number,
                            const char *text, ost_error *error)
{
    if (is_set(options, which))
        return ost_fail(error, OST_ERR_VALUE, "nccl_config gives %s twice", which->name);
    if (which->text_bytes && (!text || strlen(text) >= which->text_bytes))
        return ost_fail(error, OST_ERR_VALUE, "nccl_config's %s must be a str of under %zu bytes",
                        which->name, which->text_bytes);
    if (!which->text_bytes && (text || number <= INT_MIN || number > INT_MAX))
        return ost_fail(error, OST_ERR_VALUE, "nccl_config's %s must be a 32-bit integer",
                        which->name);
    if (text)
        memcpy((char *)options + which->offset, text, strlen(text) + 1);
    else
        set_number(options, which, (int)number);
    return OST_OK;
}

ost_status ost_nccl_options_set(ost_nccl_options *options, const char *name, int64_t number,
                                const char *text, ost_error *error)
{
    for (size_t i = 0; i < OST_LENGTH(FIELDS); i++)
        if (is_spelling_of(name, FIELDS[i].name))
            return set_field(options, &FIELDS[i], number, text, error);
    ost_error_set(error, OST_ERR_VALUE, "nccl_config has no field '%.64s'; it has", name);
    for (size_t i = 0; i < OST_LENGTH(FIELDS); i++)
        ost_error_append(error, "%s %s", i ? "," : "", FIELDS[i].name);
    return OST_ERR_VALUE;
}

ost_status ost_nccl_options_check(const ost_nccl_options *options, ost_error *error)
{
    const ost_nccl_config *given = &options->numbers;
    if (given->minCTAs > given->maxCTAs)
        return ost_fail(error, OST_ERR_VALUE,
                        "nccl_config's minCTAs is %d, so NCCL needs a maxCTAs of at least that too",
                        given->minCTAs);
    return OST_OK;
}

void ost_nccl_options_name(ost_nccl_options *options, const char *label, int version)
{
    if (*options->comm_name || version < COMM_NAME_SINCE)
        return;
    for (size_t length = 0; *label && length + 1 < sizeof options->comm_name; label++)
        if (*label != '\'')
            options->comm_name[length++] = *label;
}

ost_status ost_nccl_options_apply(const ost_nccl_options *options, int version,
                                  ost_nccl_config *config, ost_error *error)
{
    for (size_t i = 0; i < OST_LENGTH(FIELDS); i++)
        if (is_set(options, &FIELDS[i]) && version < FIELDS[i].since)
            return ost_fail(
                error, OST_ERR_BACKEND,
                "nccl_config's %s needs NCCL 2.%d%s%.0d, and %d.%d.%d would ignore it; remove "
                "the field or install a newer NCCL",
                FIELDS[i].name, FIELDS[i].since / 100 % 100, FIELDS[i].since % 100 ? "." : "",
                FIELDS[i].since % 100, OST_NCCL_VERSION_PARTS(version));
    *config = options->numbers;
    config->size = sizeof *config;
    config->magic = OST_NCCL_CONFIG_MAGIC;
    config->version = OST_NCCL_CONFIG_VERSION;
    /* Before 2.17 this field has no value for "unset". */
    config->blocking = config->blocking == UNSET ? 1 : config->blocking;
    config->netName = *options->net_name ? options->net_name : NULL;
    config->commName = *options->comm_name ? options->comm_name : NULL;
    return OST_OK;
}
