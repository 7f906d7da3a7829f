#include "env/program.h"

#include "env/env.h"
#include "util/clock.h"
#include "util/text.h"
#include "util/wait.h"

#include <dirent.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/auxv.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

/* Its value is "PID:DESCRIPTOR", with -1 for a plain start. Children inherit the variable, and the PID tells
 * them to ignore it. */
#define RECORD_VARIABLE "NVL_HANDOVER"
#define CHILD_PROGRAM_FD 3
#define CHILD_PROGRAM_PATH "/proc/self/fd/3"

/* Makes `given` absolute, and returns whether it is a lasting name of the running program. */
static bool names_this_program(const char *given, char path[PATH_MAX])
{
	bool is_descriptor = !strncmp(given, "/proc/", 6) || !strncmp(given, "/dev/fd/", 8);
	char directory[PATH_MAX] = "";
	struct stat named, running;

	return !is_descriptor && (*given == '/' || getcwd(directory, sizeof(directory))) &&
	       snprintf(path, PATH_MAX, "%s%s%s", directory, *directory ? "/" : "", given) < PATH_MAX &&
	       !stat(path, &named) && !stat("/proc/self/exe", &running) && named.st_dev == running.st_dev &&
	       named.st_ino == running.st_ino;
}

/* The path by which the program was executed is better than /proc/self/exe, because it may be a link that an
 * installation points to the next release. */
static void find_own_path(const char *argv0, char path[PATH_MAX])
{
	/* NOLINTNEXTLINE(performance-no-int-to-ptr) */
	if (names_this_program((const char *)getauxval(AT_EXECFN) ?: "", path) ||
	    names_this_program(argv0, path))
		return;

	static const char deleted[] = " (deleted)";
	ssize_t len = readlink("/proc/self/exe", path, PATH_MAX - 1), stem = len - (ssize_t)strlen(deleted);

	path[NVL_MAX(len, 0)] = '\0';
	if (stem > 0 && !strcmp(path + stem, deleted))
		path[stem] = '\0';
}

void nvl_process_observe(struct nvl_process *process)
{
	find_own_path(process->argv[0], process->path);
	pthread_sigmask(SIG_BLOCK, NULL, &process->blocked);
	prctl(PR_GET_PDEATHSIG, &process->parent_death_signal);
}

int nvl_process_inherited_record(const struct nvl_process *process)
{
	static bool is_taken;
	const char *text = getenv(RECORD_VARIABLE);
	char *end;

	if (!text || strtol(text, &end, 10) != getpid() || *end != ':' ||
	    __atomic_exchange_n(&is_taken, true, __ATOMIC_ACQ_REL))
		return -1;
	nvl_process_set_name(basename(process->argv[0])); /* in case there is no record to tell it */
	return (int)strtol(end + 1, NULL, 10);
}

void nvl_process_get_name(char name[16])
{
	char line[32] = "";

	nvl_text_read_file(line, sizeof(line), "/proc/self/comm");
	nvl_text_copy(name, 16, line);
}

void nvl_process_set_name(const char *name)
{
	int fd = *name ? open("/proc/self/comm", O_WRONLY | O_CLOEXEC) : -1;

	if (fd < 0)
		return;
	if (write(fd, name, strlen(name)) < 0 && gettid() == getpid())
		prctl(PR_SET_NAME, name);
	close(fd);
}

static bool find_deaf_thread(char name[16])
{
	DIR *tasks = opendir("/proc/self/task");
	bool is_found = false;
	char line[128];

	for (const struct dirent *task; tasks && !is_found && (task = readdir(tasks));) {
		if (*task->d_name == '.' ||
		    !nvl_text_read_file(line, sizeof(line), "/proc/self/task/%s/stat", task->d_name))
			continue;

		const char *begin = strchr(line, '('), *end = strrchr(line, ')');

		is_found = begin && end && !strncmp(end, ") D", 3);
		if (is_found)
			nvl_text_copy(name, NVL_MIN((size_t)(end - begin), 16), begin + 1);
	}
	if (tasks)
		closedir(tasks);
	return is_found;
}

int nvl_process_await_threads(uint64_t deadline, struct nvl_error *err)
{
	uint64_t now = nvl_clock_now();
	char name[16];

	if (nvl_wait_until(!find_deaf_thread(name), deadline - NVL_MIN(now, deadline)))
		return 0;
	return nvl_fail(err, ETIMEDOUT,
			"the thread %s is stuck in the kernel; look for a frozen file system or a dead disk",
			name);
}

static int check_file(struct nvl_program *program, struct nvl_error *err)
{
	const struct stat *about = &program->about;

	if (program->fd < 0 || fstat(program->fd, &program->about))
		return nvl_fail(err, errno, "cannot open %s: %m", program->path);
	if (!S_ISREG(about->st_mode) || !(about->st_mode & (S_IXUSR | S_IXGRP | S_IXOTH)))
		return nvl_fail(err, ENOEXEC, "%s is not an executable file", program->path);
	if (about->st_mode & S_IWOTH)
		return nvl_fail(err, EACCES, "every user can write to %s; run chmod o-w on it",
				program->path);
	return 0;
}

int nvl_program_open(struct nvl_program *program, const char *path, struct nvl_error *err)
{
	NVL_TEXT_COPY(program->path, path);
	program->fd = open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);

	int rc = check_file(program, err);

	if (rc)
		nvl_program_close(program);
	return rc;
}

void nvl_program_close(struct nvl_program *program)
{
	if (program->fd >= 0)
		close(program->fd);
	program->fd = -1;
}

static size_t count_words(char *const *words)
{
	size_t count = 0;

	while (words && words[count])
		count++;
	return count;
}

/* Returns the environment with `setting` in place of RECORD_VARIABLE. */
static char **make_environment(char *setting)
{
	size_t count = count_words(environ), kept = 0;
	char **words = calloc(count + 2, sizeof(*words));

	for (size_t i = 0; words && i < count; i++)
		if (strncmp(environ[i], RECORD_VARIABLE "=", sizeof(RECORD_VARIABLE)) != 0)
			words[kept++] = environ[i];
	if (words)
		words[kept] = setting;
	return words;
}

/* The child leads a process group, so that whatever it starts can be ended with it. Returns an errno value.
 */
static int spawn(pid_t *child, char *const *argv, int program_fd, int input_fd, int output_fd)
{
	posix_spawn_file_actions_t actions;
	posix_spawnattr_t attributes;
	sigset_t none;

	sigemptyset(&none);
	posix_spawnattr_init(&attributes);
	posix_spawnattr_setsigmask(&attributes, &none);
	posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETPGROUP);
	posix_spawn_file_actions_init(&actions);

	int error = posix_spawn_file_actions_adddup2(&actions, input_fd, STDIN_FILENO);

	error = error ?: posix_spawn_file_actions_adddup2(&actions, output_fd, STDOUT_FILENO);
	error = error ?: posix_spawn_file_actions_adddup2(&actions, output_fd, STDERR_FILENO);
	error = error ?: posix_spawn_file_actions_adddup2(&actions, program_fd, CHILD_PROGRAM_FD);
	error = error ?: posix_spawn_file_actions_addclosefrom_np(&actions, CHILD_PROGRAM_FD + 1);
	error = error ?: posix_spawn(child, CHILD_PROGRAM_PATH, &actions, &attributes, argv, environ);
	posix_spawn_file_actions_destroy(&actions);
	posix_spawnattr_destroy(&attributes);
	return error;
}

static int start_child(const struct nvl_program *program, const struct nvl_process *process, int input_fd,
		       int output_fd, pid_t *child, struct nvl_error *err)
{
	size_t count = count_words(process->argv);
	char **argv = calloc(count + 2, sizeof(*argv)), flag[] = NVL_CHECK_FLAG;

	if (!argv)
		return nvl_fail_no_memory(err);
	memcpy(argv + 1, process->argv, count * sizeof(*argv));
	argv[0] = process->argv[0];
	argv[1] = flag;

	int error = spawn(child, argv, program->fd, input_fd, output_fd);

	free(argv);
	return error ? nvl_fail(err, error, "cannot run %s: %m", program->path) : 0;
}

/* Returns false if the time or the room has run out first. */
static bool read_to_end(int fd, char *output, size_t size, uint64_t deadline)
{
	size_t len = 0;

	for (uint64_t now; len + 1 < size && (now = nvl_clock_now()) < deadline;) {
		if (nvl_wait(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, deadline - now) <= 0)
			continue;

		ssize_t got = read(fd, output + len, size - 1 - len);

		if (got <= 0)
			return true;
		len += (size_t)got;
		output[len] = '\0';
	}
	return false;
}

/* A process that ignores SIGCHLD gets no status, and the output alone decides. */
static int await_child(const struct nvl_program *program, pid_t child, int output_fd, char *output,
		       size_t size, struct nvl_error *err)
{
	uint64_t deadline = nvl_clock_now() + NVL_CHECK_TIME;
	bool has_ended = read_to_end(output_fd, output, size, deadline);
	uint64_t now = nvl_clock_now();
	int status = 0;

	if (!has_ended ||
	    !nvl_wait_until(waitpid(child, &status, WNOHANG), deadline - NVL_MIN(now, deadline))) {
		bool is_late = nvl_clock_now() >= deadline;

		kill(-child, SIGKILL);
		(void)nvl_wait_until(waitpid(child, &status, WNOHANG), SEC);
		*output = '\0';
		return is_late ? nvl_fail(err, ETIMEDOUT, "%s did not answer " NVL_CHECK_FLAG " within %u s",
					  program->path, (unsigned)(NVL_CHECK_TIME / SEC))
			       : nvl_fail(err, ENOEXEC, "%s is not nvlane: it prints without end",
					  program->path);
	}
	if (WIFSIGNALED(status))
		return nvl_fail(err, ENOEXEC, "%s is damaged: it died of SIG%s", program->path,
				sigabbrev_np(WTERMSIG(status)) ?: "NAL");
	if (WEXITSTATUS(status))
		return nvl_fail(err, ENOEXEC, "%s cannot take over: with " NVL_CHECK_FLAG " it exits with %d",
				program->path, WEXITSTATUS(status));
	return 0;
}

int nvl_program_try(const struct nvl_program *program, const struct nvl_process *process, int input_fd,
		    char *output, size_t size, struct nvl_error *err)
{
	int ends[2];
	pid_t child = 0;

	*output = '\0';
	if (pipe2(ends, O_CLOEXEC))
		return nvl_fail(err, errno, "cannot create a pipe: %m");

	int rc = start_child(program, process, input_fd, ends[1], &child, err);

	close(ends[1]);
	if (!rc)
		rc = await_child(program, child, ends[0], output, size, err);
	close(ends[0]);
	return rc;
}

struct exec {
	const struct nvl_process *process;
	char **environment;
	int program_fd, error;
};

/* The thread that executes a program becomes its main thread, so it first takes on what the main thread had.
 * It is a new thread, because an exec waits for the io_uring requests of its caller. */
static void *exec_as_main_thread(void *arg)
{
	struct exec *exec = arg;
	const struct nvl_process *process = exec->process;
	cpu_set_t cpus;

	if (!sched_getaffinity(getpid(), sizeof(cpus), &cpus))
		sched_setaffinity(0, sizeof(cpus), &cpus);
	prctl(PR_SET_PDEATHSIG, process->parent_death_signal);
	pthread_sigmask(SIG_SETMASK, &process->blocked, NULL);
	fexecve(exec->program_fd, process->argv, exec->environment);
	exec->error = errno;
	return NULL;
}

static bool is_unchanged(const struct nvl_program *program)
{
	const struct stat *before = &program->about;
	struct stat now;

	return !fstat(program->fd, &now) && now.st_size == before->st_size &&
	       now.st_mtim.tv_sec == before->st_mtim.tv_sec && now.st_mtim.tv_nsec == before->st_mtim.tv_nsec;
}

int nvl_program_exec(const struct nvl_program *program, const struct nvl_process *process, int record_fd,
		     struct nvl_error *err)
{
	char setting[64];
	pthread_t thread;

	if (!is_unchanged(program))
		return nvl_fail(err, ESTALE, "%s has been written to since it was checked", program->path);
	snprintf(setting, sizeof(setting), RECORD_VARIABLE "=%d:%d", getpid(), record_fd);

	struct exec exec = { process, make_environment(setting), program->fd };

	if (!exec.environment)
		return nvl_fail_no_memory(err);
	if (process->before_exec)
		process->before_exec(process->context);

	int rc = nvl_env_start_thread(&thread, "nvl-exec", exec_as_main_thread, &exec);

	if (!rc)
		pthread_join(thread, NULL);
	if (process->exec_failed)
		process->exec_failed(process->context);
	free(exec.environment);
	return nvl_fail(err, rc ? -rc : exec.error, "cannot execute %s: %m", program->path);
}
