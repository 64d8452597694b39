// Package vm runs the calling test binary again on Debian's stock kernel, under
// emulation. The control plane stays outside, where it runs at full speed.
//
// The guest sees the host's files read-only, and the control plane's namespace is its whole network.
package vm

import (
	"context"
	_ "embed"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/show/shell"
)

const (
	guestEnv = "LAB_VM_GUEST"
	// payload is where the guest finds the files that it was given.
	payload = "/run/payload"
	// apiAddr is lab.APIAddr through qemu's user network, which ends in the cluster's namespace.
	apiAddr = "10.0.2.2:6443"
	// Without norandmaps, qemu translates each program again at every exec.
	commandLine = "console=ttyS0 quiet panic=-1 softlockup_panic=1 " +
		"norandmaps mitigations=off init_on_alloc=0 tsc=reliable no_timer_check"
	timeout = 15 * time.Minute
)

//go:embed init.sh
var initScript string

// Inside reports whether this process runs in the virtual machine.
func Inside() bool { return os.Getenv(guestEnv) != "" }

// API returns, inside the virtual machine, the control plane that [Run] started.
func API(t lab.TB) *lab.API {
	t.Helper()
	ca, err := os.ReadFile(filepath.Join(payload, "ca.crt"))
	must(t, err)
	return lab.AttachAPI(t, ca, func(ctx context.Context) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "tcp", apiAddr)
	})
}

// Modprobe loads kernel modules inside the virtual machine.
func Modprobe(t lab.TB, n *lab.Namespace, modules ...string) {
	t.Helper()
	if !Inside() {
		t.Fatalf("modules are loaded only in the virtual machine")
	}
	n.Run(t, "/run/modprobe", append([]string{"--all"}, modules...)...)
}

// Run boots the virtual machine, runs this program there with args, logs its
// output, and fails unless it exits with zero.
func Run(t lab.TB, kernelArgs []string, args ...string) {
	t.Helper()
	// A guest with two emulated processors can lock up when the host is busy.
	RunBeside(t, lab.New(t), 1, kernelArgs, args...)
}

// RunBeside is [Run] with a control plane that is already there. It returns the output.
func RunBeside(t lab.TB, c *lab.Cluster, processors int, kernelArgs []string, args ...string) string {
	t.Helper()
	qemu := c.Start(t, lab.Tool(t, "qemu-system-x86_64"),
		"-accel", "tcg", "-smp", strconv.Itoa(processors), "-m", "2G",
		"-nodefaults", "-no-reboot", "-display", "none", "-serial", "stdio",
		"-kernel", filepath.Join(kernelDir(t), "vmlinuz"), "-initrd", initramfs(t, c, args),
		"-append", commandLine+" "+strings.Join(kernelArgs, " "),
		"-nic", "user,model=virtio-net-pci,ipv6=off",
		"-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap")
	select {
	case <-qemu.Done():
	case <-time.After(timeout):
		t.Errorf("the virtual machine is still running after %v", timeout)
	}
	console := strings.ReplaceAll(qemu.Log(), "\r", "")
	t.Logf("the guest's console:\n%s", console)
	if !strings.Contains(console, "\nguest exit code: 0\n") {
		t.Fatalf("the guest failed")
	}
	return console
}

func kernelDir(t lab.TB) string { return filepath.Join(lab.CacheDir(t), "linux-image-amd64") }

func initramfs(t lab.TB, c *lab.Cluster, args []string) string {
	t.Helper()
	root := filepath.Join(c.Dir, "initramfs")
	for _, dir := range []string{"bin", "run", "host", "modules", "payload"} {
		must(t, os.MkdirAll(filepath.Join(root, dir), 0o755))
	}
	write := func(name string, content []byte) { must(t, os.WriteFile(filepath.Join(root, name), content, 0o755)) }
	add := func(name, from string) {
		content, err := os.ReadFile(from)
		must(t, err)
		write(name, content)
	}
	write("init", []byte(initScript))
	write("settings", []byte(settings(t, args)))
	write("payload/ca.crt", c.CA)
	add("payload/test", "/proc/self/exe")
	add("payload/exporter", lab.ExporterBinary(t))
	add("bin/busybox", filepath.Join(kernelDir(t), "busybox"))
	for i, module := range bootModules(t, c.Namespace) {
		add(fmt.Sprintf("modules/%02d-%s", i, filepath.Base(module)), module)
	}

	var names strings.Builder
	must(t, fs.WalkDir(os.DirFS(root), ".", func(name string, _ fs.DirEntry, err error) error {
		names.WriteString(name + "\n")
		return err
	}))
	archive := root + ".cpio"
	c.Pipe(t, names.String(), lab.Tool(t, "cpio"), "--create", "--format=newc", "--directory="+root, "--file="+archive)
	return archive
}

// settings returns the shell text that init.sh reads: two paths, and the environment and command to run.
func settings(t lab.TB, args []string) string {
	command := append([]string{
		guestEnv + "=1",
		lab.IsolatedEnv + "=1", // The whole machine is a throwaway.
		lab.ExporterEnv + "=" + payload + "/exporter",
		"LAB_LONG=" + os.Getenv("LAB_LONG"),
		"LAB_SEED=" + os.Getenv("LAB_SEED"),
		"PATH=/usr/sbin:/usr/bin:/sbin:/bin",
		"TMPDIR=/run",
		"XDG_CACHE_HOME=" + filepath.Dir(lab.CacheDir(t)),
		payload + "/test",
	}, args...)
	return fmt.Sprintf("MODPROBE=%s\nKERNEL=%s\nset -- %s\n",
		shell.Command(lab.Tool(t, "modprobe")), shell.Command(kernelDir(t)), shell.Command(command...))
}

// bootModules returns, in loading order, what the guest needs to reach the host's files and network.
func bootModules(t lab.TB, n *lab.Namespace) []string {
	t.Helper()
	releases, err := os.ReadDir(filepath.Join(kernelDir(t), "lib/modules"))
	if err != nil || len(releases) != 1 {
		t.Fatalf("no kernel in %s; `make tools` unpacks it", kernelDir(t))
	}
	plan := n.Run(t, lab.Tool(t, "modprobe"), "--show-depends", "--dirname", kernelDir(t),
		"--set-version", releases[0].Name(),
		"--all", "virtio_pci", "virtio_net", "9pnet_virtio", "9p")
	var modules []string
	for line := range strings.Lines(plan) {
		if path, ok := strings.CutPrefix(strings.TrimSpace(line), "insmod "); ok && !slices.Contains(modules, path) {
			modules = append(modules, path)
		}
	}
	return modules
}

func must(t lab.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}
