/* A group's `nccl_config`: parsing its fields, and turning them into an ncclConfig_t. */
#ifndef OST_BACKENDS_NCCL_OPTIONS_H
#define OST_BACKENDS_NCCL_OPTIONS_H

#include "backends/nccl/nccl_api.h"
#include "base/error.h"

/* Holds no pointers, so equal options have equal bytes. */
typedef struct {
    ost_nccl_config numbers; /* its strings stay NULL */
    char net_name[32];
    char comm_name[64];
} ost_nccl_options;

void ost_nccl_options_init(ost_nccl_options *options);

/* Sets a field to `text` or, if that is NULL, to `number`. It may be named as in nccl.h
 * ("maxCTAs") or in snake case ("max_ctas"). */
OST_CHECKED ost_status ost_nccl_options_set(ost_nccl_options *options, const char *name,
                                            int64_t number, const char *text, ost_error *error);

/* Refuses fields that do not fit together. */
OST_CHECKED ost_status ost_nccl_options_check(const ost_nccl_options *options, ost_error *error);

/* Makes a group's label its commName, unless it has one or `version` would ignore it. */
void ost_nccl_options_name(ost_nccl_options *options, const char *label, int version);

/* Makes a config that points into `options`. It refuses a field that `version` would ignore. */
OST_CHECKED ost_status ost_nccl_options_apply(const ost_nccl_options *options, int version,
                                              ost_nccl_config *config, ost_error *error);

#endif
