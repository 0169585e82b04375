/* Fills a struct of function pointers from a shared library. */
#ifndef OST_BASE_SYMBOLS_H
#define OST_BASE_SYMBOLS_H

#include "base/error.h"

typedef struct {
    const char *name;
    size_t offset; /* of its pointer in the struct */
} ost_symbol;

/* For a list of X(result, name, parameters): a struct's field, and its row of a symbol table. The
 * latter needs the struct's type under the name `api_type`. */
// NOLINTNEXTLINE(bugprone-macro-parentheses): a declarator cannot be parenthesised
#define OST_SYMBOL_FIELD(result, name, parameters) result(*name) parameters;
#define OST_SYMBOL_ROW(result, name, parameters) {#name, offsetof(api_type, name)},

/* Loads a library privately. On failure it returns NULL, and appends the loader's reason to `error`
 * on a new line. */
void *ost_library_open(const char *path, ost_error *error);

/* Returns the name of the first symbol that `library`, a dlopen handle, lacks; or NULL. */
const char *ost_symbols_resolve(void *library, const ost_symbol *symbols, size_t count, void *api);

#endif
