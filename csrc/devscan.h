/* What GPUs exist, and waiting for that to change. Calls return a negative errno on failure. */
#ifndef DEVSCAN_H
#define DEVSCAN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* ---- Scanning ---- */

struct devscan_node {
	char name[24];	 /* "card0", "renderD128" or "accel0"; empty if there is no such node */
	bool present;	 /* it exists below /dev */
	bool linked;	 /* udev's by-path link exists and points at it */
	uint32_t group;
	uint64_t inode;	 /* with born_ns, tells a node from its successor of the same name */
	int64_t born_ns; /* 0 where the file system keeps no birth time */
};

struct devscan_card {
	struct devscan_node primary, render;
	char devpath[1024]; /* of the bus device below /sys, as uevents spell it */
	char driver[256];   /* empty if none is bound */
	int vendor, device; /* -1 unless it is a PCI device */
	int numa_node;	    /* -1 if unknown */
	int vfs;	    /* enabled SR-IOV virtual functions; -1 unless it is a PF */
	bool is_vf;
};

/* Both take resolved paths to /sys and /dev. */

/* Reads one card or NPU by its primary node's name. Fails with ENODEV if sysfs has none. */
int devscan_probe(const char *sys, const char *dev, const char *name, struct devscan_card *card);

/* Fills in at most `room` cards and returns how many there are: call again if that is more. */
int devscan_scan(const char *sys, const char *dev, struct devscan_card *cards, int room);

/* ---- Waiting ---- */

enum devscan_kind {
	DEVSCAN_CREATED, /* inotify: `name` appeared in `watch` */
	DEVSCAN_DELETED, /* inotify: `name` left `watch`, or `watch` itself went if that is empty */
	DEVSCAN_CHANGED, /* inotify: written, or given other attributes */
	DEVSCAN_MISSED,	 /* inotify's queue overflowed */
	DEVSCAN_UEVENTS_LOST, /* the uevent socket's buffer overflowed */
	DEVSCAN_WOKEN,	 /* by devscan_wake */
	DEVSCAN_REMOVED, /* uevent: the device at the devpath `name` is going */
	DEVSCAN_UPDATED, /* uevent: anything else about it, bar the signals of health: */
	DEVSCAN_WEDGED,	 /* `detail` lists the ways to recover it */
	DEVSCAN_RESET_BEGUN,
	DEVSCAN_RESET_DONE,
	DEVSCAN_AER_BEGUN,
	DEVSCAN_AER_FAILED,
	DEVSCAN_AER_DONE,
};

struct devscan_event {
	enum devscan_kind kind;
	int watch;
	char name[1024];
	char detail[64];
};

enum devscan_interest {
	DEVSCAN_ENTRIES,    /* names coming and going in a directory */
	DEVSCAN_ATTRIBUTES, /* also their owners and modes */
	DEVSCAN_CONTENT,    /* a file being written */
};

/* Belongs to one thread; only devscan_wake may be called from others. */
struct devscan_waiter;

/* Returns NULL and sets errno on failure. */
struct devscan_waiter *devscan_create(void);
void devscan_destroy(struct devscan_waiter *waiter);

/* Returns the watch's number, which is the same for the same inode. */
int devscan_watch(struct devscan_waiter *waiter, const char *path, enum devscan_interest interest);
void devscan_unwatch(struct devscan_waiter *waiter, int watch);

/* Subscribes to the kernel's uevents about DRM, accel and PCI devices. */
int devscan_listen(struct devscan_waiter *waiter);

/* Returns 1 with the next event, or 0 on timeout. A negative timeout never ends. */
int devscan_wait(struct devscan_waiter *waiter, int timeout_ms, struct devscan_event *event);
/* Takes the next events for as long as they are deletions under this watch, and their names fit.
 * Writes each name with a slash after it, and returns the number of bytes. If no event is queued,
 * it first waits for up to `wait_us`, which must be under a second. */
size_t devscan_deletions(struct devscan_waiter *waiter, int watch, int wait_us, char *names, size_t room);
void devscan_wake(struct devscan_waiter *waiter);

/* ---- Memory ---- */

/* Has malloc keep less of what is freed. Call it before starting any thread. */
void devscan_spare_memory(void);

#endif
