package kubelets

import (
	"crypto/rand"
	_ "embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/google/go-cmp/cmp"

	"proxyhealth_exporter/internal/lab"
)

const (
	cgroupsEnv = "LAB_CGROUPS"
	cgroupRoot = "/sys/fs/cgroup"
	// lifetime is how long a cluster may run if nothing stops it.
	lifetime = 20 * time.Minute
)

//go:embed guard.sh
var guardScript string

// Confine calls run, which must start the lab with env in its environment and
// wait for it to end. It then fails the test if a process, mount or cgroup is
// left, or a setting of the machine has changed. Call it outside the lab.
func Confine(t lab.TB, run func(env string)) {
	t.Helper()
	if os.Geteuid() != 0 {
		t.Fatalf("kubelets need root")
	}
	before := machineState(t)
	cgroups := makeCgroups(t)
	release := guard(t, cgroups, lifetime)
	t.Cleanup(func() {
		if left := processesIn(t, cgroups); len(left) > 0 {
			t.Errorf("processes outlived the lab: %v", left)
		}
		release()
		for _, dir := range cgroups {
			if exists(t, dir) {
				t.Errorf("the cgroup %s is left", dir)
			}
		}
		if diff := cmp.Diff(before, machineState(t)); diff != "" {
			t.Errorf("the machine has changed (-before +after):\n%s", diff)
		}
	})
	run(cgroupsEnv + "=" + strings.Join(cgroups, " "))
}

// makeCgroups makes a child of this process's cgroup in each hierarchy, so that
// the cluster stays under whatever limits the caller has.
func makeCgroups(t lab.TB) (dirs []string) {
	t.Helper()
	name := "proxyhealth-test-" + rand.Text()
	for line := range strings.Lines(readFile(t, "/proc/self/cgroup")) {
		// hierarchy-ID:controller-list:cgroup-path, where version 2 has no controllers. See cgroups(7).
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if fields[1] == "" {
			continue
		}
		parent := filepath.Join(cgroupRoot, strings.TrimPrefix(fields[1], "name="), fields[2])
		dir := filepath.Join(parent, name)
		must(t, os.Mkdir(dir, 0o755))
		dirs = append(dirs, dir)
		if fields[1] == "cpuset" {
			// A new cpuset has no CPUs and no memory, and takes no process until it has.
			for _, file := range []string{"cpuset.cpus", "cpuset.mems"} {
				must(t, os.WriteFile(filepath.Join(dir, file), []byte(readFile(t, filepath.Join(parent, file))), 0))
			}
			must(t, os.WriteFile(filepath.Join(dir, "cgroup.clone_children"), []byte("1"), 0))
		}
	}
	if len(dirs) == 0 {
		return []string{makeUnifiedCgroup(t, name)}
	}
	return dirs
}

// makeUnifiedCgroup is for a machine with version 2 alone. There, a cgroup that holds a process can't give controllers
// to a child, so the new one goes under the nearest that does give them:
// https://docs.kernel.org/admin-guide/cgroup-v2.html#no-internal-process-constraint
func makeUnifiedCgroup(t lab.TB, name string) string {
	t.Helper()
	own := strings.TrimPrefix(strings.TrimSpace(readFile(t, "/proc/self/cgroup")), "0::")
	for parent := filepath.Join(cgroupRoot, own); strings.HasPrefix(parent, cgroupRoot); parent = filepath.Dir(parent) {
		given := strings.Fields(readFile(t, filepath.Join(parent, "cgroup.subtree_control")))
		if slices.Contains(given, "cpu") && slices.Contains(given, "memory") && slices.Contains(given, "pids") {
			dir := filepath.Join(parent, name)
			must(t, os.Mkdir(dir, 0o755))
			must(t, os.WriteFile(filepath.Join(dir, "cgroup.subtree_control"), []byte("+"+strings.Join(given, " +")), 0))
			return dir
		}
	}
	t.Fatalf("no cgroup above this process gives its children the controllers cpu, memory and pids; " +
		"a container needs the host's cgroup namespace, as with docker run --cgroupns=host")
	return ""
}

// guard starts a process that empties and removes the cgroups when release is
// called, when this process ends in any way, or when the limit has passed.
func guard(t lab.TB, cgroups []string, limit time.Duration) (release func()) {
	t.Helper()
	cmd := exec.Command("bash",
		append([]string{"-c", guardScript, "guard", fmt.Sprint(limit.Seconds())}, cgroups...)...)
	// In a session of its own, it survives the interrupt that ends the tests.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	stdin, err := cmd.StdinPipe()
	must(t, err)
	must(t, cmd.Start())
	return func() {
		if err := errors.Join(stdin.Close(), cmd.Wait()); err != nil {
			t.Errorf("remove the cgroups: %v", err)
		}
	}
}

// joinCgroups moves this process, and so all that it starts, into the cgroups that [Confine] made.
func joinCgroups(t lab.TB) []string {
	t.Helper()
	cgroups := strings.Fields(os.Getenv(cgroupsEnv))
	if len(cgroups) == 0 {
		t.Fatalf("the cluster must run under kubelets.Confine")
	}
	for _, dir := range cgroups {
		moveBelow(t, dir, os.Getpid())
	}
	return cgroups
}

// moveBelow puts a process in a child of a cgroup, since with version 2 only those without children may hold one.
func moveBelow(t lab.TB, cgroup string, pid int) {
	t.Helper()
	child := filepath.Join(cgroup, "lab")
	must(t, os.Mkdir(child, 0o755))
	must(t, os.WriteFile(filepath.Join(child, "cgroup.procs"), fmt.Append(nil, pid), 0))
}

func processesIn(t lab.TB, cgroups []string) (pids []string) {
	t.Helper()
	for _, dir := range cgroups {
		must(t, filepath.WalkDir(dir, func(path string, d fs.DirEntry, err error) error {
			if err == nil && d.Name() == "cgroup.procs" {
				pids = append(pids, strings.Fields(readFile(t, path))...)
			}
			return err
		}))
	}
	return pids
}

// machineState returns what a kubelet, containerd or kube-proxy would change on a machine that it had to itself.
func machineState(t lab.TB) map[string]string {
	t.Helper()
	state := map[string]string{"mounts": readFile(t, "/proc/self/mounts")}
	for _, key := range []string{
		"vm/overcommit_memory", "vm/panic_on_oom", "kernel/panic", "kernel/panic_on_oops", "kernel/hostname",
		"kernel/keys/root_maxkeys", "kernel/keys/root_maxbytes", "net/netfilter/nf_conntrack_max",
		"net/ipv4/ip_forward",
	} {
		state[key] = readFile(t, "/proc/sys/"+key)
	}
	for _, path := range []string{
		"/etc/cni", "/etc/kubernetes", "/lib/modules", "/opt/containerd", "/run/containerd", "/run/xtables.lock",
		"/usr/libexec/kubernetes", "/var/lib/cni", "/var/lib/containerd", "/var/lib/kubelet", "/var/log/pods",
		"/sys/fs/cgroup/memory/kubepods", "/sys/fs/cgroup/pids/kubepods", "/sys/fs/cgroup/kubepods",
		"/sys/class/net/cni0",
	} {
		state[path] = fmt.Sprint("exists: ", exists(t, path))
	}
	return state
}

func exists(t lab.TB, path string) bool {
	t.Helper()
	_, err := os.Lstat(path)
	if errors.Is(err, fs.ErrNotExist) {
		return false
	}
	must(t, err)
	return true
}

func readFile(t lab.TB, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	must(t, err)
	return string(content)
}
