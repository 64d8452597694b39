package lab

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/read/kernel/userns"
)

const (
	// IsolatedEnv marks the re-executed process and its children.
	IsolatedEnv = "LAB_ISOLATED"
	// scratch is a private tmpfs. Covering /run also hides the host's xtables lock.
	scratch = "/run"
)

// Main runs a package's tests in isolation, and exits. Call it from TestMain.
func Main(m interface{ Run() int }) {
	Isolate()
	os.Exit(m.Run())
}

// Isolated reports whether this process is the one that [Isolate] started, or
// a child of it.
func Isolated() bool { return os.Getenv(IsolatedEnv) != "" }

// Isolate runs the program again in new network, mount and PID namespaces, and
// in a user namespace unless it is root. It returns only in the new process,
// which inherits files from descriptor 3 on. When either process ends, however
// it ends, the kernel removes all that was started inside.
func Isolate(files ...*os.File) {
	// The parent-death signal follows the thread that forked, not the process.
	runtime.LockOSThread()
	switch {
	case !Isolated():
		os.Exit(reexec(files))
	case os.Getpid() == 1:
		if err := furnish(); err != nil {
			os.Exit(refused(err))
		}
	}
}

// refused explains why there is no lab, and returns the exit code.
func refused(err error) int {
	fmt.Fprintf(os.Stderr, "The lab can't make its namespaces: %v.\nThe likely cause is that %s.\n"+
		"Or run the same target as root, as in: sudo env \"PATH=$PATH\" make demo\n", err, userns.Restriction(os.DirFS("/proc/sys")))
	return 1
}

func reexec(files []*os.File) int {
	cmd := exec.Command("/proc/self/exe")
	cmd.Args = os.Args
	cmd.Env = append(os.Environ(), IsolatedEnv+"=1", "PATH="+os.Getenv("PATH")+":/usr/sbin:/sbin")
	cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = os.Stdin, os.Stdout, os.Stderr, files
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWNET | unix.CLONE_NEWNS | unix.CLONE_NEWPID,
	}
	if os.Geteuid() != 0 {
		cmd.SysProcAttr.Cloneflags |= unix.CLONE_NEWUSER
		cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	cmd.SysProcAttr.Pdeathsig = unix.SIGKILL

	signals := make(chan os.Signal, 1)
	signal.Notify(signals, unix.SIGINT, unix.SIGTERM, unix.SIGQUIT)
	if err := cmd.Start(); err != nil {
		return refused(err)
	}
	go func() {
		for s := range signals {
			_ = cmd.Process.Signal(s) // It may have just ended.
		}
	}()
	err := cmd.Wait()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.Exited() {
		return exit.ExitCode()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "lab:", err)
		return 1
	}
	return 0
}

func furnish() error {
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return fmt.Errorf("make mounts private: %w", err)
	}
	if err := unix.Mount("proc", "/proc", "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, ""); err != nil {
		return fmt.Errorf("mount /proc: %w", err)
	}
	if err := unix.Mount("tmpfs", scratch, "tmpfs", 0, "mode=755"); err != nil {
		return fmt.Errorf("mount %s: %w", scratch, err)
	}
	return loopbackUp()
}

// loopbackUp acts on the calling thread's network namespace.
func loopbackUp() error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("bring lo up: %w", err)
	}
	defer unix.Close(fd)
	req, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	req.SetUint16(unix.IFF_UP | unix.IFF_LOOPBACK | unix.IFF_RUNNING)
	if err := unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, req); err != nil {
		return fmt.Errorf("bring lo up: %w", err)
	}
	return nil
}
