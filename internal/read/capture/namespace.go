package capture

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/read/kernel/userns"
)

var errNoNamespace = errors.New("can't make a network namespace to load the nft rules into")

// inNewNamespace runs fn on a thread in an empty network namespace. Sockets that
// it opens and programs that it starts are in there too, and it ends with the thread.
func inNewNamespace(fn func() error) error {
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread() // and never unlocked, so that the runtime discards the thread
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			done <- fmt.Errorf("%w: %w", errNoNamespace, err)
			return
		}
		done <- fn()
	}()
	return <-done
}

// rerunMarker is set in the environment of a rerun, which finds its files on descriptor 3.
const rerunMarker = "_PROXYHEALTH_RERUN"

// NamespaceError says that the output of "nft list" needs a network namespace, which this
// process may not make. The command should then end with the result of Rerun.
type NamespaceError struct {
	files []file
	cause error
}

func (n *NamespaceError) Error() string { return n.cause.Error() }

// Rerun repeats the command in a user namespace, where anyone has that privilege.
// It returns the exit code. The files are handed over, since a pipe can't be read twice.
func (n *NamespaceError) Rerun(ctx context.Context, stdout io.Writer) (int, error) {
	refuse := func(err error) (int, error) {
		return 0, fmt.Errorf("%w; %s; run this with sudo, or %s, which needs no privileges",
			err, userns.Restriction(os.DirFS("/proc/sys")), giveSnapshot)
	}
	if os.Getenv(rerunMarker) != "" {
		return refuse(n.cause)
	}
	r, w, err := os.Pipe()
	if err != nil {
		return 0, err
	}
	cmd := exec.CommandContext(ctx, "/proc/self/exe", os.Args[1:]...)
	cmd.Env, cmd.ExtraFiles = append(os.Environ(), rerunMarker+"=1"), []*os.File{r}
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  syscall.CLONE_NEWUSER,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{HostID: os.Getgid(), Size: 1}},
	}
	err = cmd.Start()
	_ = r.Close()
	if err != nil {
		_ = w.Close()
		return refuse(fmt.Errorf("%w: %w", errNoNamespace, err))
	}
	_ = json.NewEncoder(w).Encode(n.files) // the rerun reports a short read
	_ = w.Close()
	if err := cmd.Wait(); cmd.ProcessState.ExitCode() < 0 {
		return 0, err
	}
	return cmd.ProcessState.ExitCode(), nil
}

// inheritedFiles returns the files of the check that this process is a rerun of, if it is one.
func inheritedFiles() (files []file, isRerun bool, err error) {
	if os.Getenv(rerunMarker) == "" {
		return nil, false, nil
	}
	pipe := os.NewFile(3, "files")
	defer func() { _ = pipe.Close() }()
	err = json.NewDecoder(pipe).Decode(&files)
	return files, true, err
}
