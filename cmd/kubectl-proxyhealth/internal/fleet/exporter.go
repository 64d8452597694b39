package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
)

// What the manifests under deploy/ give an exporter's pod.
const (
	scrapeLabel      = "proxyhealth-exporter/scrape"
	portAnnotation   = "proxyhealth-exporter/port"
	schemeAnnotation = "proxyhealth-exporter/scheme"
	secretAnnotation = "proxyhealth-exporter/auth-secret"
	containerName    = "proxyhealth-exporter"
	defaultProgram   = "/proxyhealth_exporter"
	defaultPort      = "19249"
)

var errNoExporter = errors.New("no exporter runs on this node")

// exporter is how to reach the exporter in one pod.
type exporter struct {
	node, namespace, pod, container string
	scheme, port                    string
	// secret names the Secret that holds its user name and password, if it wants them.
	secret string
	// program and flags are its command line.
	program string
	flags   []string
	// down says why the container is not running.
	down        error
	terminating bool
}

// exporters returns each node's exporter: of the named node, or of all if the name is empty.
func (c *Client) exporters(ctx context.Context, node string) (map[string]*exporter, error) {
	o := metav1.ListOptions{LabelSelector: scrapeLabel + "=true", FieldSelector: onNode(node)}
	found := map[string]*exporter{}
	add := func(pod *corev1.Pod) {
		// A pod with a network of its own can't see the node's rules, so any tenant's label counts for nothing.
		if !pod.Spec.HostNetwork || pod.Spec.NodeName == "" || len(pod.Spec.Containers) == 0 {
			return
		}
		if e, other := newExporter(pod), found[pod.Spec.NodeName]; other == nil || e.rank() > other.rank() {
			found[e.node] = e
		}
	}
	err := list(ctx, c, c.namespace, "pods", o, add)
	if c.namespace == "" && lacksRight(err) {
		err = list(ctx, c, metav1.NamespaceSystem, "pods", o, add)
	}
	return found, err
}

func onNode(name string) string {
	if name == "" {
		return ""
	}
	return fields.OneTermEqualSelector("spec.nodeName", name).String()
}

// running returns the node's exporter, or why it can't be asked.
func (c *Client) running(ctx context.Context, node string) (*exporter, error) {
	found, err := c.exporters(ctx, node)
	switch e := found[node]; {
	case err != nil:
		return nil, err
	case e == nil:
		return nil, fmt.Errorf("no exporter runs on a node named %q", node)
	default:
		return e, e.down
	}
}

// rank orders the pods of one node, of which there are several during a rollout or a change of form.
func (e *exporter) rank() int {
	switch {
	case e.down != nil:
		return 0
	case e.terminating:
		return 1
	}
	return 2
}

func newExporter(pod *corev1.Pod) *exporter {
	e := &exporter{
		node: pod.Spec.NodeName, namespace: pod.Namespace, pod: pod.Name, program: defaultProgram,
		secret: pod.Annotations[secretAnnotation], terminating: pod.DeletionTimestamp != nil,
		scheme: "http", port: cmp.Or(validPort(pod.Annotations[portAnnotation]), defaultPort),
	}
	if strings.EqualFold(pod.Annotations[schemeAnnotation], "https") {
		e.scheme = "https"
	}
	container := &pod.Spec.Containers[0]
	for _, containers := range [][]corev1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		for i := range containers {
			if containers[i].Name == containerName {
				container = &containers[i]
			}
		}
	}
	e.container, e.down = container.Name, whyDown(pod, container.Name)
	args := container.Args
	if len(container.Command) > 0 && strings.HasPrefix(path.Base(container.Command[0]), "proxyhealth") {
		e.program, args = container.Command[0], append(container.Command[1:], args...)
	}
	env := map[string]string{}
	for _, v := range container.Env {
		if v.ValueFrom == nil {
			env[v.Name] = v.Value
		} else if ref := v.ValueFrom.FieldRef; ref != nil && ref.FieldPath == "spec.nodeName" {
			env[v.Name] = e.node
		}
	}
	e.flags = flagsOf(args, env)
	return e
}

func validPort(text string) string {
	if n, err := strconv.ParseUint(text, 10, 16); err != nil || n == 0 {
		return ""
	}
	return text
}

// flagsOf returns a container's flags, each as one word and with $(NAME) replaced as the kubelet does. A flag whose
// value only the kubelet knows is left out.
func flagsOf(args []string, env map[string]string) []string {
	var joined, flags []string
	for _, arg := range args {
		last := len(joined) - 1
		switch {
		case strings.HasPrefix(arg, "-"):
			joined = append(joined, arg)
		case arg != "serve" && last >= 0 && !strings.Contains(joined[last], "="):
			joined[last] += "=" + arg
		}
	}
	for _, flag := range joined {
		for name, value := range env {
			flag = strings.ReplaceAll(flag, "$("+name+")", value)
		}
		if !strings.Contains(flag, "$(") {
			flags = append(flags, flag)
		}
	}
	return flags
}

// whyDown goes by the one container, since a sidecar answers while kube-proxy is crashing and its pod is not ready.
func whyDown(pod *corev1.Pod, container string) error {
	reason := ""
	if pod.Status.Phase != corev1.PodRunning {
		reason = cmp.Or(pod.Status.Reason, string(pod.Status.Phase), "not started")
	}
	for _, s := range append(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses...) {
		switch state := s.State; {
		case s.Name != container:
		case state.Waiting != nil:
			reason = cmp.Or(state.Waiting.Reason, "waiting")
		case state.Terminated != nil:
			reason = cmp.Or(state.Terminated.Reason, "terminated")
		case state.Running != nil && pod.Status.Phase == corev1.PodPending:
			reason = ""
		}
	}
	if reason == "" {
		return nil
	}
	return fmt.Errorf("the exporter in pod %s/%s is not running: %s", pod.Namespace, pod.Name, reason)
}
