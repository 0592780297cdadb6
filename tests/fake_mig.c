/* The part of fake_nvml.c that makes and destroys MIG instances, by an H100's rules, and sets modes.
 *
 * It rewrites the file `made`, under a lock on the file `lock`. That has `instance` and `slice`
 * lines, and also `mode GPU-UUID MIG` and `compute GPU-UUID MODE`.
 * If the file `fuse` has N bytes, then at the Nth moment just before or after a change, the calling
 * process and its parent are killed.
 */

/* By index. A bit of `starts` is a memory slice at which an instance may start. */
static const struct profile {
	const char *name;
	unsigned id, size, starts, most, mib, multiprocessors, copy, decoders, ofa;
} profiles[] = {
	{"1g.10gb", 19, 1, 0x7f, 7, 9856, 16, 1, 1, 0},
	{"2g.20gb", 14, 2, 0x15, 3, 19968, 32, 2, 2, 0},
	{"3g.40gb", 9, 4, 0x11, 2, 40192, 60, 3, 3, 0},
	{"4g.40gb", 5, 4, 0x01, 1, 40192, 64, 4, 4, 0},
	{"7g.80gb", 0, 8, 0x01, 1, 80384, 132, 8, 7, 1},
	[NVML_GPU_INSTANCE_PROFILE_1_SLICE_REV1] = {"1g.10gb+me", 20, 1, 0x7f, 1, 9856, 16, 1, 1, 1},
	[NVML_GPU_INSTANCE_PROFILE_1_SLICE_REV2] = {"1g.20gb", 15, 2, 0x55, 4, 19968, 26, 1, 1, 0},
};
enum { PROFILES = sizeof profiles / sizeof *profiles, MAX_INSTANCES = 15 };

/* A compute instance has the handle of its GPU instance, and the ID 0. */
struct nvmlGpuInstance_st { char unused; };
static struct nvmlGpuInstance_st instances[MAX_GPUS][MAX_INSTANCES];

typedef struct {
	nvmlDevice_t gpu;
	unsigned id, start;
	const struct profile *profile;
} Instance;

static const struct profile *profile_with(unsigned id)
{
	for (const struct profile *each = profiles; each < profiles + PROFILES; each++)
		if (each->name && each->id == id)
			return each;
	return NULL;
}

static int nth_instance(nvmlDevice_t d, unsigned nth, Instance *to)
{
	char rest[LINE], name[32];
	if (!find("instance", d->uuid, nth, rest))
		return 0;
	sscanf(rest, "%u %31s %u", &to->id, name, &to->start);
	for (to->gpu = d, to->profile = profiles; !to->profile->name || strcmp(to->profile->name, name);)
		to->profile++;
	return 1;
}

static nvmlReturn_t look_at(void *handle, Instance *to)
{
	unsigned number = (nvmlGpuInstance_t)handle - *instances;
	LOOK(&gpus[number / MAX_INSTANCES]);
	for (unsigned i = 0; nth_instance(&gpus[number / MAX_INSTANCES], i, to); i++)
		if (to->id == number % MAX_INSTANCES)
			return NVML_SUCCESS;
	return NVML_ERROR_INVALID_ARGUMENT;
}

#define LOOK_AT(handle) Instance it; TRY(look_at(handle, &it))

/* Whether a line that starts with `word` names the instance. It copies that line's first word. */
static int names(const char *word, const Instance *it, char first[96])
{
	char rest[LINE];
	for (unsigned i = 0, gi; find(word, it->gpu->uuid, i, rest); i++)
		if (sscanf(rest, *word == 's' ? "%95s %u" : "%95s %*u %*u %u", first, &gi) == 2 && gi == it->id)
			return 1;
	return 0;
}

static void burn_fuse(void)
{
	struct stat fuse;
	char path[PATH_MAX];
	if (stat(beside("fuse", path), &fuse) || !fuse.st_size || truncate(path, fuse.st_size - 1))
		return;
	if (fuse.st_size == 1) {
		kill(getppid(), SIGKILL);
		raise(SIGKILL);
	}
}

static void unlock(int *lock) { close(*lock); }

#define LOCK() __attribute__((cleanup(unlock))) int lock = open_beside("lock", O_CREAT); flock(lock, LOCK_EX)

/* Drops the lines that start with `old`, if there is one, and adds `new`. */
static nvmlReturn_t change(const char *old, const char *new)
{
	char line[LINE], from[PATH_MAX], to[PATH_MAX];
	burn_fuse();
	FILE *in = fopen(beside("made", to), "r"), *out = fopen(beside("edited", from), "w");
	if (!in || !out)
		return NVML_ERROR_NO_PERMISSION;
	while (fgets(line, LINE, in))
		if (!old || strncmp(line, old, strlen(old)))
			fputs(line, out);
	fputs(new, out);
	fclose(in), fclose(out), rename(from, to);
	burn_fuse();
	return NVML_SUCCESS;
}

static nvmlReturn_t set(const char *word, nvmlDevice_t d, unsigned value)
{
	char old[LINE], new[LINE];
	sprintf(old, "%s %s", word, d->uuid);
	sprintf(new, "%s %s %u\n", word, d->uuid, value);
	return change(old, new);
}

nvmlReturn_t nvmlDeviceGetComputeMode(nvmlDevice_t d, nvmlComputeMode_t *to)
{
	char rest[LINE];
	LOOK(d);
	*to = find("compute", d->uuid, 0, rest) ? atoi(rest) : NVML_COMPUTEMODE_DEFAULT;
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceSetComputeMode(nvmlDevice_t d, nvmlComputeMode_t mode)
{
	LOOK(d);
	LOCK();
	return now.mig > 0 ? NVML_ERROR_NOT_SUPPORTED : set("compute", d, mode);
}

nvmlReturn_t nvmlDeviceSetMigMode(nvmlDevice_t d, unsigned mode, nvmlReturn_t *activation)
{
	char rest[LINE];
	int major, minor;
	LOOK(d);
	LOCK();
	TRY(nvmlDeviceGetCudaComputeCapability(d, &major, &minor));
	if (now.mig < 0)
		return NVML_ERROR_NOT_SUPPORTED;
	/* Before Hopper it takes a reset, which the caller's own handle prevents. */
	int is_busy = major < 9 || find("instance", d->uuid, 0, rest) || find("process", d->uuid, 0, rest);
	*activation = (int)mode == now.mig ? NVML_SUCCESS : is_busy ? NVML_ERROR_IN_USE : set("mode", d, mode);
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGpuInstanceProfileInfo(nvmlDevice_t d, unsigned index, nvmlGpuInstanceProfileInfo_t *to)
{
	LOOK(d);
	if (index >= PROFILES || !profiles[index].name || now.mig < 0)
		return NVML_ERROR_NOT_SUPPORTED;
	const struct profile *p = &profiles[index];
	*to = (nvmlGpuInstanceProfileInfo_t){
		.id = p->id, .sliceCount = atoi(p->name), .instanceCount = p->most, .memorySizeMB = p->mib,
		.multiprocessorCount = p->multiprocessors, .copyEngineCount = p->copy,
		.decoderCount = p->decoders, .jpegCount = p->decoders, .ofaCount = p->ofa};
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGpuInstancePossiblePlacements_v2(nvmlDevice_t d, unsigned id,
							   nvmlGpuInstancePlacement_t *to, unsigned *n)
{
	LOOK(d);
	const struct profile *profile = profile_with(id);
	if (!strcmp(now.state, "closed"))
		return NVML_ERROR_NO_PERMISSION;
	if (!profile)
		return NVML_ERROR_INVALID_ARGUMENT;
	for (unsigned start = *n = 0; start < 8; start++)
		if (profile->starts >> start & 1)
			to[(*n)++] = (nvmlGpuInstancePlacement_t){start, profile->size};
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceCreateGpuInstanceWithPlacement(nvmlDevice_t d, unsigned id,
						      const nvmlGpuInstancePlacement_t *at, nvmlGpuInstance_t *to)
{
	char line[LINE];
	LOCK();
	LOOK(d);
	const struct profile *profile = profile_with(id);
	unsigned alike = 0;
	if (now.mig <= 0)
		return NVML_ERROR_NOT_SUPPORTED;
	if (!profile || at->size != profile->size || !(profile->starts >> at->start & 1))
		return NVML_ERROR_INVALID_ARGUMENT;
	Instance other;
	for (unsigned i = 0; nth_instance(d, i, &other); i++) {
		int overlaps = at->start < other.start + other.profile->size && other.start < at->start + at->size;
		if (overlaps || (other.profile == profile && ++alike == profile->most))
			return NVML_ERROR_INSUFFICIENT_RESOURCES;
	}
	/* In the kernel module, an instance's ID and its place determine each other. */
	unsigned gi = (8 + at->start) / at->size - 1;
	*to = &instances[d - gpus][gi];
	sprintf(line, "instance %s %u %s %u\n", d->uuid, gi, profile->name, at->start);
	return change(NULL, line);
}

nvmlReturn_t nvmlDeviceGetGpuInstances(nvmlDevice_t d, unsigned id, nvmlGpuInstance_t *to, unsigned *n)
{
	LOOK(d);
	Instance each;
	if (now.mig <= 0)
		return NVML_ERROR_NOT_SUPPORTED;
	for (unsigned i = *n = 0; nth_instance(d, i, &each); i++)
		if (each.profile->id == id)
			to[(*n)++] = &instances[d - gpus][each.id];
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGpuInstanceById(nvmlDevice_t d, unsigned id, nvmlGpuInstance_t *to)
{
	Instance it;
	nvmlReturn_t rc = look_at(*to = &instances[d - gpus][id], &it);
	return rc == NVML_ERROR_INVALID_ARGUMENT ? NVML_ERROR_NOT_FOUND : rc;
}

nvmlReturn_t nvmlGpuInstanceGetInfo(nvmlGpuInstance_t handle, nvmlGpuInstanceInfo_t *to)
{
	LOOK_AT(handle);
	*to = (nvmlGpuInstanceInfo_t){it.gpu, it.id, it.profile->id, {it.start, it.profile->size}};
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpuInstanceDestroy(nvmlGpuInstance_t handle)
{
	char line[LINE];
	LOCK();
	LOOK_AT(handle);
	if (names("slice", &it, line))
		return NVML_ERROR_IN_USE;
	sprintf(line, "instance %s %u ", it.gpu->uuid, it.id);
	return change(line, "");
}

/* Only the profiles that have all of the GPU instance are known here. The ID of each is its number of
 * multiprocessors. 1g.20gb has two, and the first is that of 1g.10gb. */
nvmlReturn_t nvmlGpuInstanceGetComputeInstanceProfileInfo(nvmlGpuInstance_t handle, unsigned index, unsigned engines,
							  nvmlComputeInstanceProfileInfo_t *to)
{
	LOOK_AT(handle);
	unsigned sevenths = atoi(it.profile->name), id = index ? it.profile->multiprocessors : 16;
	*to = (nvmlComputeInstanceProfileInfo_t){.id = id, .sliceCount = sevenths, .multiprocessorCount = id};
	int is_usual = index == (sevenths == 7 ? NVML_COMPUTE_INSTANCE_PROFILE_7_SLICE : sevenths - 1);
	int is_second = it.profile->id == 15 && index == NVML_COMPUTE_INSTANCE_PROFILE_1_SLICE_REV1;
	return is_usual || is_second ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlGpuInstanceCreateComputeInstance(nvmlGpuInstance_t handle, unsigned id, nvmlComputeInstance_t *to)
{
	char line[LINE];
	struct timeval time;
	LOCK();
	LOOK_AT(handle);
	if (names("slice", &it, line))
		return NVML_ERROR_INSUFFICIENT_RESOURCES;
	gettimeofday(&time, NULL); /* Sources differ on whether a UUID comes back, so here none does. */
	sprintf(line, "slice %s MIG-%08lx-dddd-dddd-dddd-%012lx %u 0 %u %s %u\n", it.gpu->uuid, time.tv_sec,
		time.tv_usec, it.id, it.profile->mib, it.profile->name, id);
	*to = (nvmlComputeInstance_t)handle;
	return change(NULL, line);
}

nvmlReturn_t nvmlGpuInstanceGetComputeInstances(nvmlGpuInstance_t handle, unsigned id, nvmlComputeInstance_t *to, unsigned *n)
{
	LOOK_AT(handle);
	*to = (nvmlComputeInstance_t)handle;
	*n = names("slice", &it, (char[96]){0});
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlComputeInstanceDestroy(nvmlComputeInstance_t handle)
{
	char uuid[96], line[LINE];
	LOCK();
	LOOK_AT(handle);
	if (names("process", &it, uuid))
		return NVML_ERROR_IN_USE;
	if (!names("slice", &it, uuid))
		return NVML_ERROR_INVALID_ARGUMENT;
	sprintf(line, "slice %s %s", it.gpu->uuid, uuid);
	return change(line, "");
}
