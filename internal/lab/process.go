package lab

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// logLines is how much of each log a failure shows.
const logLines = 40

// Process is a program running in a namespace. Its methods that start or stop
// it must not race with the others.
type Process struct {
	ns       *Namespace
	template *exec.Cmd
	log      *os.File

	cmd  *exec.Cmd
	done chan struct{}
}

// Start runs a program in the background.
func (n *Namespace) Start(t TB, name string, args ...string) *Process {
	t.Helper()
	return n.StartCommand(t, n.Command(name, args...))
}

// StartCommand runs cmd's path, arguments, directory and environment in the background.
func (n *Namespace) StartCommand(t TB, cmd *exec.Cmd) *Process {
	t.Helper()
	must(t, cmd.Err)
	log, err := os.CreateTemp(n.Dir, "*.log")
	must(t, err)
	p := &Process{ns: n, template: cmd, log: log}
	t.Cleanup(func() {
		p.Kill()
		log.Close()
		if t.Failed() {
			t.Logf("end of the log of %s:\n%s", p.name(), p.tail())
		}
	})
	p.Restart(t)
	return p
}

// Restart kills the process if it is running, and starts it again with the same log.
func (p *Process) Restart(t TB) {
	t.Helper()
	p.Kill()
	cmd := &exec.Cmd{
		Path: p.template.Path, Args: p.template.Args, Dir: p.template.Dir, Env: p.template.Env,
		Stdout: p.log, Stderr: p.log,
		// A group of its own takes signals with its children, and none from the terminal.
		SysProcAttr: &syscall.SysProcAttr{Setpgid: true},
	}
	must(t, p.ns.Do(cmd.Start))
	done := make(chan struct{})
	p.cmd, p.done = cmd, done
	go func() {
		_ = cmd.Wait() // Wait reads the result from ProcessState.
		close(done)
	}()
}

// PID returns the process ID, valid in this process's /proc.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Done returns a channel that is closed when the process ends.
func (p *Process) Done() <-chan struct{} { return p.done }

// Running reports whether the process has yet to end.
func (p *Process) Running() bool {
	select {
	case <-p.done:
		return false
	default:
		return p.cmd != nil
	}
}

func (p *Process) signalGroup(s syscall.Signal) {
	if p.Running() {
		_ = unix.Kill(-p.PID(), s) // It may have just ended.
	}
}

// Freeze suspends the process and its children.
func (p *Process) Freeze() { p.signalGroup(unix.SIGSTOP) }

// Thaw undoes [Process.Freeze].
func (p *Process) Thaw() { p.signalGroup(unix.SIGCONT) }

// Kill ends the process and its children at once.
func (p *Process) Kill() {
	if p.Running() {
		p.signalGroup(unix.SIGKILL)
		<-p.done
	}
}

// Stop sends SIGTERM and returns the exit code.
func (p *Process) Stop(t TB) int {
	t.Helper()
	_ = p.cmd.Process.Signal(unix.SIGTERM) // It may have ended already.
	p.Thaw()
	return p.Wait(t)
}

// Wait waits for the process to end, and returns its exit code, or -1 after a signal.
func (p *Process) Wait(t TB) int {
	t.Helper()
	select {
	case <-p.done:
	case <-time.After(Patience):
		t.Fatalf("%s is still running after %v", p.name(), Patience)
	}
	return p.cmd.ProcessState.ExitCode()
}

// Log returns all that the process has written to its standard output and error.
func (p *Process) Log() string {
	b, err := os.ReadFile(p.log.Name())
	if err != nil {
		return err.Error()
	}
	return string(b)
}

// Eventually is like [Eventually], but gives up as soon as the process ends.
func (p *Process) Eventually(t TB, check func() error) {
	t.Helper()
	Eventually(t, func() error {
		t.Helper()
		if !p.Running() {
			t.Fatalf("%s ended: %v", p.name(), p.cmd.ProcessState)
		}
		return check()
	})
}

func (p *Process) name() string { return filepath.Base(p.template.Path) }

func (p *Process) tail() string {
	lines := strings.Split(strings.TrimSpace(p.Log()), "\n")
	return strings.Join(lines[max(0, len(lines)-logLines):], "\n")
}
