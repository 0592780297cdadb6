#define _GNU_SOURCE
#include "devscan.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/magic.h>
#include <linux/netlink.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/inotify.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <time.h>
#include <unistd.h>

#include "parse.h"

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* ---- Scanning ---- */

static const struct family {
	const char *class;  /* in /sys/class, and in the bus device's directory */
	const char *folder; /* in /dev */
	const char *prefix; /* of the primary node's name, and the end of its by-path link's */
} families[] = {
	{"drm", "dri", "card"},
	{"accel", "accel", "accel"},
};

/* snprintf that says whether all of it fitted. */
__attribute__((format(printf, 3, 4)))
static bool put(char *out, size_t size, const char *format, ...)
{
	va_list arguments;
	va_start(arguments, format);
	int length = vsnprintf(out, size, format, arguments);
	va_end(arguments);
	return length >= 0 && (size_t)length < size;
}

static const char *base_name(const char *path)
{
	const char *slash = strrchr(path, '/');
	return slash ? slash + 1 : path;
}

/* Tells "there is no such card" from "we could not look", which must not read as a removal. */
static int failure(void)
{
	return errno == EMFILE || errno == ENFILE || errno == ENOMEM ? -errno : -ENODEV;
}

/* Sets `value` to -1 if the attribute is missing or is no number. Fails if we could not look. */
static int read_int(int dir, const char *name, int *value)
{
	char text[32];
	*value = -1;
	int fd = openat(dir, name, O_RDONLY | O_CLOEXEC);
	if (fd < 0)
		return failure() == -ENODEV ? 0 : failure();
	ssize_t size = read(fd, text, sizeof text);
	close(fd);
	if (size <= 0 || !devscan_parse_int(text, (size_t)size, value))
		*value = -1;
	return 0;
}

static bool read_link_name(int dir, const char *link, char *name, size_t size)
{
	char target[PATH_MAX];
	ssize_t length = readlinkat(dir, link, target, sizeof target - 1);
	if (length < 0)
		return false;
	target[length] = '\0';
	return put(name, size, "%s", base_name(target));
}

/* Counts the entries named `prefix` and a number. `last` has room for a name, and gets one. */
static int count_numbered(int device, const char *folder, const char *prefix, char *last)
{
	int count = 0, fd = openat(device, folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	if (fd < 0)
		return failure();
	DIR *dir = fdopendir(fd);
	if (!dir) {
		close(fd);
		return -ENOMEM;
	}
	for (struct dirent *entry; (entry = readdir(dir));)
		if (devscan_is_numbered(entry->d_name, prefix)) {
			strcpy(last, entry->d_name);
			count++;
		}
	closedir(dir);
	return count;
}

/*
 * Reading sriov_numvfs waits for the device's lock, which a bind, a reset or making VFs holds for
 * seconds. So count the link that the kernel makes for each VF. Only a fake tree may lack those.
 */
static int read_vfs(int device, struct devscan_card *card)
{
	char name[sizeof card->render.name];
	struct statfs system;
	card->vfs = -1;
	if (faccessat(device, "sriov_numvfs", F_OK, 0) < 0)
		return 0;
	int links = count_numbered(device, ".", "virtfn", name);
	if (links < 0)
		return links;
	bool fake = fstatfs(device, &system) < 0 || system.f_type != SYSFS_MAGIC;
	card->vfs = links;
	return fake && !links ? read_int(device, "sriov_numvfs", &card->vfs) : 0;
}

static void read_node(int folder, const struct devscan_card *card, const char *role,
		      struct devscan_node *node)
{
	struct statx status;
	if (!node->name[0] ||
	    statx(folder, node->name, 0, STATX_BASIC_STATS | STATX_BTIME, &status) < 0 ||
	    S_ISDIR(status.stx_mode)) /* what a runtime leaves when it mounts a missing node */
		return;
	node->present = true;
	node->group = status.stx_gid;
	node->inode = status.stx_ino;
	if (status.stx_mask & STATX_BTIME)
		node->born_ns = status.stx_btime.tv_sec * 1000000000LL + status.stx_btime.tv_nsec;

	char link[PATH_MAX], target[sizeof node->name];
	node->linked = put(link, sizeof link, "by-path/%s-%s-%s",
			   card->vendor < 0 ? "platform" : "pci", base_name(card->devpath), role) &&
		       read_link_name(folder, link, target, sizeof target) &&
		       strcmp(target, node->name) == 0;
}

/* `link` is /sys/class/CLASS/NAME. */
static bool find_devpath(const char *sys, const char *link, struct devscan_card *card)
{
	char path[PATH_MAX], device[PATH_MAX];
	/* The kernel's link, ../../DEVPATH/CLASS/NAME, gives it in one call; realpath takes twenty. */
	ssize_t length = readlink(link, path, sizeof path - 1);
	path[length < 0 ? 0 : length] = '\0';
	const char *tail = link + strlen(sys) + strlen("/class");
	int kept = (int)length - (int)strlen(tail) - (int)strlen("../..");
	if (kept > 0 && strncmp(path, "../../devices/", 14) == 0 && strcmp(path + 5 + kept, tail) == 0)
		return put(card->devpath, sizeof card->devpath, "%.*s", kept, path + 5);

	if (!put(device, sizeof device, "%s/device", link) || !realpath(device, path))
		return false;
	size_t skip = strncmp(path, sys, strlen(sys)) == 0 ? strlen(sys) : 0;
	return put(card->devpath, sizeof card->devpath, "%s", path + skip);
}

/* `folder` is the open /dev/dri, or negative while there is none. */
static int read_card(const char *sys, int folder, const struct family *family, const char *name,
		     struct devscan_card *card)
{
	char link[PATH_MAX], path[PATH_MAX];
	memset(card, 0, sizeof *card);
	strcpy(card->primary.name, name);
	if (!put(link, sizeof link, "%s/class/%s/%s", sys, family->class, name) ||
	    !put(path, sizeof path, "%s/device", link) || !find_devpath(sys, link, card))
		return -ENODEV;

	int device = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);
	if (device < 0)
		return failure();
	/* The render node's number bears no relation to the card's, so look it up. */
	int result = count_numbered(device, family->class, "renderD", card->render.name);
	if (result < 0 || (result = read_vfs(device, card)) < 0)
		goto out;

	read_link_name(device, "driver", card->driver, sizeof card->driver);
	if ((result = read_int(device, "vendor", &card->vendor)) < 0 ||
	    (result = read_int(device, "device", &card->device)) < 0 ||
	    (result = read_int(device, "numa_node", &card->numa_node)) < 0)
		goto out;
	card->is_vf = faccessat(device, "physfn", F_OK, 0) == 0;
	/* Nodes go before sysfs does, so nodes seen after those reads vouch for them. */
	read_node(folder, card, family->prefix, &card->primary);
	read_node(folder, card, "render", &card->render);
out:
	close(device);
	return result;
}

static int open_folder(const char *dev, const struct family *family)
{
	char path[PATH_MAX];
	if (!put(path, sizeof path, "%s/%s", dev, family->folder))
		return -ENAMETOOLONG;
	int folder = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);
	return folder < 0 ? failure() : folder;
}

int devscan_probe(const char *sys, const char *dev, const char *name, struct devscan_card *card)
{
	for (const struct family *family = families; family < families + COUNT(families); family++) {
		if (!devscan_is_numbered(name, family->prefix))
			continue;
		int folder = open_folder(dev, family);
		if (folder < 0 && folder != -ENODEV)
			return folder;
		int result = read_card(sys, folder, family, name, card);
		if (folder >= 0)
			close(folder);
		return result;
	}
	return -ENODEV;
}

/* Adds to the `count` cards found so far, and returns the new count. */
static int scan_family(const char *sys, const char *dev, const struct family *family,
		       struct devscan_card *cards, int room, int count)
{
	char path[PATH_MAX];
	if (!put(path, sizeof path, "%s/class/%s", sys, family->class))
		return -ENAMETOOLONG;
	DIR *class = opendir(path);
	if (!class)
		return failure() == -ENODEV ? count : failure();
	int folder = open_folder(dev, family);
	if (folder < 0 && folder != -ENODEV)
		count = folder;

	for (struct dirent *entry; count >= 0 && (entry = readdir(class));) {
		if (!devscan_is_numbered(entry->d_name, family->prefix))
			continue;
		int result = count < room ? read_card(sys, folder, family, entry->d_name, &cards[count]) : 0;
		if (result == 0)
			count++;
		else if (result != -ENODEV)
			count = result;
	}
	if (folder >= 0)
		close(folder);
	closedir(class);
	return count;
}

int devscan_scan(const char *sys, const char *dev, struct devscan_card *cards, int room)
{
	int count = 0;
	for (size_t i = 0; i < COUNT(families) && count >= 0; i++)
		count = scan_family(sys, dev, &families[i], cards, room, count);
	return count;
}

/* ---- Waiting ---- */

enum { INOTIFY, UEVENTS, WAKE, FDS };

struct devscan_waiter {
	struct pollfd fds[FDS]; /* poll ignores those that are still -1 */
	size_t next, end;	/* the inotify events in `buffer` that are yet to be returned */
	bool uevents_turn;	/* the last event returned came from inotify */
	_Alignas(struct inotify_event) char buffer[4096];
};

struct devscan_waiter *devscan_create(void)
{
	struct devscan_waiter *waiter = calloc(1, sizeof *waiter);
	if (!waiter)
		return NULL;
	for (int i = 0; i < FDS; i++)
		waiter->fds[i] = (struct pollfd){.fd = -1, .events = POLLIN};
	waiter->fds[WAKE].fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
	if (waiter->fds[WAKE].fd < 0) {
		free(waiter);
		return NULL;
	}
	return waiter;
}

void devscan_destroy(struct devscan_waiter *waiter)
{
	if (!waiter)
		return;
	for (int i = 0; i < FDS; i++)
		if (waiter->fds[i].fd >= 0)
			close(waiter->fds[i].fd);
	free(waiter);
}

int devscan_watch(struct devscan_waiter *waiter, const char *path, enum devscan_interest interest)
{
	enum { ENTRIES = IN_CREATE | IN_DELETE | IN_MOVE | IN_ONLYDIR };
	static const uint32_t masks[] = {
		[DEVSCAN_ENTRIES] = ENTRIES,
		[DEVSCAN_ATTRIBUTES] = ENTRIES | IN_ATTRIB,
		[DEVSCAN_CONTENT] = IN_CLOSE_WRITE | IN_ATTRIB,
	};
	int *fd = &waiter->fds[INOTIFY].fd;
	if (*fd < 0 && (*fd = inotify_init1(IN_NONBLOCK | IN_CLOEXEC)) < 0)
		return -errno;
	int watch = inotify_add_watch(*fd, path, masks[interest] | IN_MASK_ADD);
	return watch < 0 ? -errno : watch;
}

void devscan_unwatch(struct devscan_waiter *waiter, int watch)
{
	inotify_rm_watch(waiter->fds[INOTIFY].fd, watch);
}

int devscan_listen(struct devscan_waiter *waiter)
{
	int fd = socket(AF_NETLINK, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, NETLINK_KOBJECT_UEVENT);
	if (fd < 0)
		return -errno;
	struct sockaddr_nl kernel_events = {.nl_family = AF_NETLINK, .nl_groups = 1};
	if (bind(fd, (struct sockaddr *)&kernel_events, sizeof kernel_events) < 0) {
		int error = errno;
		close(fd);
		return -error;
	}
	int size = 4 << 20; /* a lost uevent is never replayed; the kernel grants what it allows */
	setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &size, sizeof size);
	waiter->fds[UEVENTS].fd = fd;
	return 0;
}

static int bare_event(struct devscan_event *event, enum devscan_kind kind)
{
	event->kind = kind;
	event->watch = -1;
	event->name[0] = '\0';
	return 1;
}

static int take_inotify_event(struct devscan_waiter *waiter, struct devscan_event *event)
{
	const struct inotify_event *raw = (const void *)(waiter->buffer + waiter->next);
	waiter->next += sizeof *raw + raw->len;
	if (raw->mask & IN_Q_OVERFLOW)
		return bare_event(event, DEVSCAN_MISSED);
	if (raw->mask & (IN_CREATE | IN_MOVED_TO))
		event->kind = DEVSCAN_CREATED;
	else if (raw->mask & (IN_DELETE | IN_MOVED_FROM | IN_IGNORED | IN_UNMOUNT))
		event->kind = DEVSCAN_DELETED;
	else
		event->kind = DEVSCAN_CHANGED;
	event->watch = raw->wd;
	strcpy(event->name, raw->len ? raw->name : "");
	return 1;
}

static int take_uevent(int fd, struct devscan_event *event)
{
	char message[8192];
	struct sockaddr_nl sender = {0};
	socklen_t length = sizeof sender;
	ssize_t size = recvfrom(fd, message, sizeof message, 0, (struct sockaddr *)&sender, &length);
	if (size < 0)
		return errno == ENOBUFS ? bare_event(event, DEVSCAN_UEVENTS_LOST) : 0;
	/* Only the kernel has port 0. */
	return sender.nl_pid == 0 && devscan_parse_uevent(message, (size_t)size, event);
}

static int64_t now_ms(void)
{
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000LL + now.tv_nsec / 1000000;
}

static bool refill(struct devscan_waiter *waiter)
{
	ssize_t size = read(waiter->fds[INOTIFY].fd, waiter->buffer, sizeof waiter->buffer);
	waiter->next = 0;
	waiter->end = size < 0 ? 0 : (size_t)size;
	return size > 0;
}

size_t devscan_deletions(struct devscan_waiter *waiter, int watch, int wait_us, char *names, size_t room)
{
	struct timespec wait = {.tv_nsec = wait_us * 1000L};
	if (waiter->next == waiter->end && ppoll(&waiter->fds[INOTIFY], 1, &wait, NULL) <= 0)
		return 0;

	char *end = names;
	while (waiter->next < waiter->end || refill(waiter)) {
		const struct inotify_event *raw = (const void *)(waiter->buffer + waiter->next);
		if (raw->wd != watch || !(raw->mask & IN_DELETE) || raw->len > room - (size_t)(end - names))
			break;
		end = stpcpy(end, raw->name);
		*end++ = '/';
		waiter->next += sizeof *raw + raw->len;
	}
	return (size_t)(end - names);
}

int devscan_wait(struct devscan_waiter *waiter, int timeout_ms, struct devscan_event *event)
{
	struct pollfd *fds = waiter->fds;
	int64_t deadline = now_ms() + timeout_ms;
	eventfd_t wakes;

	/* The two sources take turns, so that a burst of one cannot hold up the other. */
	bool uevents_turn = waiter->uevents_turn && fds[UEVENTS].fd >= 0;
	waiter->uevents_turn = false;
	if (uevents_turn && take_uevent(fds[UEVENTS].fd, event))
		return 1;

	while (waiter->next == waiter->end) {
		int64_t left = deadline - now_ms();
		int ready = poll(fds, FDS, timeout_ms < 0 ? -1 : left < 0 ? 0 : (int)left);
		if (ready < 0 && errno == EINTR)
			continue;
		if (ready <= 0)
			return ready < 0 ? -errno : 0;

		if (fds[INOTIFY].revents) {
			refill(waiter);
		} else if (fds[WAKE].revents && eventfd_read(fds[WAKE].fd, &wakes) == 0) {
			return bare_event(event, DEVSCAN_WOKEN);
		} else if (fds[UEVENTS].revents && take_uevent(fds[UEVENTS].fd, event)) {
			return 1;
		} else if (timeout_ms >= 0 && left <= 0) {
			return 0; /* other devices' uevents must not keep the caller from its timers */
		}
	}
	waiter->uevents_turn = true;
	return take_inotify_event(waiter, event);
}

void devscan_wake(struct devscan_waiter *waiter)
{
	eventfd_write(waiter->fds[WAKE].fd, 1);
}
