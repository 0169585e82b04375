/* Writes a checkpoint's checksums of the first N bytes of its input, for each N that it is given
 * after "tables" or "default". */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "checkpoint/checksums.h"

enum { MOST_BLOCKS = 16 };

int main(int count, char **arguments)
{
    /* The data starts at the second byte, as nothing need be aligned. */
    static _Alignas(64) char buffer[1 + MOST_BLOCKS * OST_CHECKSUM_BLOCK];
    const size_t available = fread(buffer + 1, 1, sizeof buffer - 1, stdin);
    for (int i = 2; i < count; i++) {
        const size_t bytes = strtoul(arguments[i], NULL, 10);
        uint32_t sums[MOST_BLOCKS];
        if (bytes > available)
            return 1;
        ost_checksums(buffer + 1, bytes, strcmp(arguments[1], "tables") == 0, sums);
        fwrite(sums, sizeof *sums, ost_checksum_count(bytes), stdout);
    }
    return 0;
}
