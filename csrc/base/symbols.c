#include "base/symbols.h"

#include <dlfcn.h>
#include <string.h>

void *ost_library_open(const char *path, ost_error *error)
{
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        ost_error_append(error, "\n  %s", dlerror());
    return library;
}

const char *ost_symbols_resolve(void *library, const ost_symbol *symbols, size_t count, void *api)
{
    for (size_t i = 0; i < count; i++) {
        void *address = dlsym(library, symbols[i].name);
        if (!address)
            return symbols[i].name;
        memcpy((char *)api + symbols[i].offset, &address, sizeof address);
    }
    return NULL;
}
