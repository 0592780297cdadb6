#include "devscan.h"

#include <malloc.h>

/* Left to itself, glibc raises this threshold to the largest block that was ever freed. */
void devscan_return_blocks(int bytes)
{
#ifdef M_MMAP_THRESHOLD
	mallopt(M_MMAP_THRESHOLD, bytes);
#else
	(void)bytes;
#endif
}
