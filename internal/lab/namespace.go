package lab

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const threadNamespace = "/proc/thread-self/ns/net"

// Namespace is a network namespace with its loopback up.
type Namespace struct {
	// Dir is a scratch directory in memory, removed with the namespace.
	Dir string
	// HTTP dials from inside the namespace.
	HTTP *http.Client

	file *os.File
}

// NewNamespace makes an empty namespace.
func NewNamespace(t TB) *Namespace {
	t.Helper()
	if !Isolated() {
		t.Fatalf("the lab needs lab.Main in TestMain, or lab.Isolate in main")
	}
	dir, err := os.MkdirTemp(scratch, "lab")
	must(t, err)
	n := &Namespace{Dir: dir}
	n.HTTP = &http.Client{Transport: &http.Transport{DialContext: n.DialContext, DisableCompression: true}, Timeout: 30 * time.Second}
	must(t, visit(func() error { return unix.Unshare(unix.CLONE_NEWNET) }, func() (err error) {
		if n.file, err = os.Open(threadNamespace); err != nil {
			return err
		}
		return loopbackUp()
	}))
	t.Cleanup(func() {
		n.HTTP.CloseIdleConnections()
		n.file.Close()
		if err := os.RemoveAll(dir); err != nil {
			t.Errorf("%v", err)
		}
	})
	return n
}

// visit calls f on this goroutine, between enter and a return to the present namespace.
func visit(enter, f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := os.Open(threadNamespace)
	if err != nil {
		return err
	}
	defer home.Close()
	if err := enter(); err != nil {
		return fmt.Errorf("enter network namespace: %w", err)
	}
	defer func() {
		if err := setns(home); err != nil {
			panic(fmt.Sprintf("lab: thread is stuck in a network namespace: %v", err))
		}
	}()
	return f()
}

func setns(f *os.File) error { return unix.Setns(int(f.Fd()), unix.CLONE_NEWNET) }

// Do calls f on a thread inside the namespace. Sockets that f opens and
// processes that it starts stay there; goroutines that it starts do not, and
// neither does /proc/net (use /proc/thread-self/net).
func (n *Namespace) Do(f func() error) error {
	return visit(func() error { return setns(n.file) }, f)
}

// FD returns the namespace's descriptor, as netlink libraries take it.
func (n *Namespace) FD() int { return int(n.file.Fd()) }

// Path returns a name for the namespace that other processes can open.
func (n *Namespace) Path() string { return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), n.FD()) }

// DialContext connects from inside the namespace to a literal address.
func (n *Namespace) DialContext(ctx context.Context, network, address string) (conn net.Conn, err error) {
	err = n.Do(func() error {
		conn, err = new(net.Dialer).DialContext(ctx, network, address)
		return err
	})
	return conn, err
}

// Listen opens a TCP listener inside the namespace.
func (n *Namespace) Listen(t TB, address string) (l net.Listener) {
	t.Helper()
	must(t, n.Do(func() (err error) {
		l, err = net.Listen("tcp", address)
		return err
	}))
	t.Cleanup(func() { l.Close() })
	return l
}

// Get fetches a URL from inside the namespace.
func (n *Namespace) Get(url string) (code int, body []byte, err error) {
	resp, err := n.HTTP.Get(url)
	if err != nil {
		return 0, nil, err
	}
	defer resp.Body.Close()
	body, err = io.ReadAll(resp.Body)
	return resp.StatusCode, body, err
}

// Command prepares a command with none of the caller's environment but PATH, so
// that no KUBECONFIG or HTTP proxy leaks in. Start it inside [Namespace.Do].
func (n *Namespace) Command(name string, args ...string) *exec.Cmd {
	cmd := exec.Command(name, args...)
	cmd.Env = []string{
		"PATH=" + os.Getenv("PATH"),
		"HOME=" + n.Dir,
		"TMPDIR=" + n.Dir,
		"XTABLES_LOCKFILE=" + n.XTablesLock(),
		"GORACE=atexit_sleep_ms=0",
	}
	return cmd
}

// XTablesLock returns the lock file that iptables-legacy uses in this namespace.
func (n *Namespace) XTablesLock() string { return filepath.Join(n.Dir, "xtables.lock") }

// Try runs a command, for at most [Patience], and returns its standard output.
// An error includes its standard error.
func (n *Namespace) Try(stdin, name string, args ...string) (string, error) {
	var stdout, stderr bytes.Buffer
	cmd := n.Command(name, args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(stdin), &stdout, &stderr
	err := n.Do(cmd.Start)
	if err == nil {
		// A command that hangs must fail its test, not the whole run.
		deadline := time.AfterFunc(Patience, func() { _ = cmd.Process.Kill() })
		defer deadline.Stop()
		err = cmd.Wait()
	}
	if err != nil {
		return stdout.String(), fmt.Errorf("%s: %w: %s", cmd, err, bytes.TrimSpace(stderr.Bytes()))
	}
	return stdout.String(), nil
}

// Run runs a command that must succeed, and returns its standard output.
func (n *Namespace) Run(t TB, name string, args ...string) string {
	t.Helper()
	return n.Pipe(t, "", name, args...)
}

// Pipe is [Namespace.Run] with standard input.
func (n *Namespace) Pipe(t TB, stdin, name string, args ...string) string {
	t.Helper()
	out, err := n.Try(stdin, name, args...)
	must(t, err)
	return out
}

// Sysctl sets a key such as "net/ipv4/ip_forward".
func (n *Namespace) Sysctl(t TB, key, value string) {
	t.Helper()
	if !strings.HasPrefix(key, "net/") {
		t.Fatalf("sysctl %s is not confined to a network namespace", key)
	}
	must(t, n.Do(func() error { return os.WriteFile("/proc/sys/"+key, []byte(value), 0) }))
}

// WriteFile writes a file under Dir and returns its path.
func (n *Namespace) WriteFile(t TB, name, content string) string {
	t.Helper()
	path := filepath.Join(n.Dir, name)
	must(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func (n *Namespace) mkdir(t TB, prefix string) string {
	t.Helper()
	dir, err := os.MkdirTemp(n.Dir, prefix)
	must(t, err)
	return dir
}
