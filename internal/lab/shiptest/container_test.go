package shiptest

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// object is a piece of runc's config.json.
type object = map[string]any

// container is the image under runc, set up as a kubelet would from a pod's spec.
type container struct {
	*lab.Exporter
	node *lab.Cluster
	spec corev1.Container
	id   string
}

func startContainer(t *testing.T, node *lab.Cluster, pod corev1.PodSpec) *container {
	t.Helper()
	dir := os.Getenv(imageDirEnv)
	image := parse[struct {
		OCIv1 struct {
			Config struct{ Entrypoint, Env []string }
		}
	}](t, read(t, dir+"/image.json")).OCIv1.Config
	c := &container{node: node, spec: exporterIn(pod), id: filepath.Base(node.Dir)}
	security := c.spec.SecurityContext

	args := slices.Concat(image.Entrypoint, c.spec.Args)
	const jitter = "--kubernetes.startup-jitter="
	at := slices.IndexFunc(args, func(arg string) bool { return strings.HasPrefix(arg, jitter) })
	if at < 0 {
		t.Fatalf("no start-up jitter in %q", args)
	}
	args[at] = jitter + "1s" // The one departure from the manifest.

	var caps []string
	for _, capability := range security.Capabilities.Add {
		caps = append(caps, "CAP_"+string(capability))
	}
	// runc creates mount points, so containers cannot share a root.
	rootfs := filepath.Join(node.Dir, "rootfs")
	run(t, ".", "cp", "-a", dir+"/rootfs", rootfs)
	config, err := json.Marshal(object{
		"ociVersion": "1.0.2",
		"root":       object{"path": rootfs, "readonly": *security.ReadOnlyRootFilesystem},
		"mounts":     c.mounts(t, pod),
		"process": object{
			"args": args, "env": append(image.Env, c.env(t)...), "cwd": "/",
			"user":            object{"uid": *security.RunAsUser},
			"noNewPrivileges": !*security.AllowPrivilegeEscalation,
			"capabilities":    object{"bounding": caps, "effective": caps, "permitted": caps},
		},
		// With no network namespace of its own, it stays in the node's.
		"linux": object{
			"namespaces":    []object{{"type": "pid"}, {"type": "mount"}, {"type": "ipc"}},
			"readonlyPaths": []string{"/proc/sys"},
			"seccomp":       defaultSeccomp(t, caps),
		},
	})
	must(t, err)
	node.WriteFile(t, "config.json", string(config))

	process := node.Start(t, lab.Tool(t, "runc"), "--root="+node.Dir+"/runc", "run", "--bundle="+node.Dir, c.id)
	t.Cleanup(func() { node.Run(t, "runc", "--root="+node.Dir+"/runc", "delete", "--force", c.id) })
	c.Exporter = awaitServing(t, node, process, fmt.Sprintf("%s:%d", lab.NodeIP(inet.IPv4), c.spec.LivenessProbe.HTTPGet.Port.IntVal))
	return c
}

func awaitServing(t *testing.T, node *lab.Cluster, p *lab.Process, addr string) *lab.Exporter {
	t.Helper()
	e := &lab.Exporter{Process: p, URL: "http://" + addr}
	e.Eventually(t, func() error {
		_, _, err := node.Get(e.URL + "/-/healthy")
		return err
	})
	return e
}

func (c *container) configMap(t *testing.T, name string) map[string]string {
	t.Helper()
	var m corev1.ConfigMap
	must(t, c.node.Request(http.MethodGet, "/api/v1/namespaces/kube-system/configmaps/"+name, nil, &m))
	return m.Data
}

func (c *container) env(t *testing.T) (list []string) {
	t.Helper()
	env := map[string]string{
		"KUBERNETES_SERVICE_HOST": c.node.Frontend(t, "kubernetes", inet.IPv4).Addr().String(),
		"KUBERNETES_SERVICE_PORT": "443",
	}
	for _, from := range c.spec.EnvFrom {
		maps.Copy(env, c.configMap(t, from.ConfigMapRef.Name))
	}
	for _, v := range c.spec.Env {
		env[v.Name] = v.Value
		if v.ValueFrom != nil && v.ValueFrom.FieldRef.FieldPath == "spec.nodeName" {
			env[v.Name] = c.node.Name
		}
	}
	for key, value := range env {
		list = append(list, key+"="+value)
	}
	return list
}

func (c *container) mounts(t *testing.T, pod corev1.PodSpec) []object {
	t.Helper()
	files := func(at string, content map[string]string) object {
		dir := filepath.Join(c.node.Dir, "volumes", at)
		for name, text := range content {
			write(t, filepath.Join(dir, name), text)
		}
		return object{"destination": at, "source": dir, "options": []string{"bind", "ro"}}
	}
	mounts := []object{
		{"destination": "/proc", "type": "proc", "source": "proc"},
		{"destination": "/dev", "type": "tmpfs", "source": "tmpfs"},
		files("/var/run/secrets/kubernetes.io/serviceaccount", map[string]string{
			"token":  strings.TrimSpace(c.node.Kubectl(t, "", "-n", "kube-system", "create", "token", pod.ServiceAccountName)),
			"ca.crt": string(c.node.CA),
		}),
	}
	for _, m := range c.spec.VolumeMounts {
		switch v := volume(pod, m.Name); {
		case v.EmptyDir != nil:
			mounts = append(mounts, object{"destination": m.MountPath, "type": "tmpfs", "source": "tmpfs"})
		case v.ConfigMap != nil:
			mounts = append(mounts, files(m.MountPath, c.configMap(t, v.ConfigMap.Name)))
		default:
			t.Fatalf("volume %s is of an unexpected kind", v.Name)
		}
	}
	return mounts
}

// defaultSeccomp resolves the profile that comes with buildah and CRI-O for these capabilities.
func defaultSeccomp(t *testing.T, caps []string) object {
	t.Helper()
	type condition struct{ Caps, Arches []string }
	profile := parse[struct {
		DefaultAction   string
		DefaultErrnoRet int
		Syscalls        []json.RawMessage
	}](t, read(t, "/usr/share/containers/seccomp.json"))
	held := func(capability string) bool { return slices.Contains(caps, capability) }
	calls := slices.DeleteFunc(profile.Syscalls, func(raw json.RawMessage) bool {
		rule := parse[struct{ Includes, Excludes condition }](t, string(raw))
		return slices.ContainsFunc(rule.Excludes.Caps, held) ||
			len(rule.Includes.Caps) > 0 && !slices.ContainsFunc(rule.Includes.Caps, held) ||
			len(rule.Includes.Arches) > 0 && !slices.Contains(rule.Includes.Arches, runtime.GOARCH)
	})
	return object{"defaultAction": profile.DefaultAction, "defaultErrnoRet": profile.DefaultErrnoRet, "syscalls": calls}
}

// exec is kubectl exec.
func (c *container) exec(argv ...string) (string, error) {
	return c.node.Try("", "runc", append([]string{"--root=" + c.node.Dir + "/runc", "exec", c.id}, argv...)...)
}

func (c *container) checkProbes(t *testing.T) {
	t.Helper()
	for _, probe := range []*corev1.Probe{c.spec.LivenessProbe, c.spec.ReadinessProbe} {
		if probe == nil {
			continue
		}
		if code, body := c.Get(t, probe.HTTPGet.Path); code != http.StatusOK {
			t.Errorf("%s: HTTP %d: %s", probe.HTTPGet.Path, code, body)
		}
	}
}
