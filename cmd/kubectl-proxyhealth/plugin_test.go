package main

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"unicode"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

func TestPlugin(t *testing.T) {
	c := newCluster(t)
	c.simulate(t, 20001, answers(http.StatusOK, healthyNode))
	for name, test := range map[string]func(*testing.T, *cluster){
		"real exporters": testRealExporters, "fleet": testFleet, "odd answers": testOddAnswers,
		"rights": testRights, "bad input": testBadInput, "most nodes hang": testMostNodesHang,
	} {
		t.Run(name, func(t *testing.T) { test(t, c) })
	}
}

// expect compares standard output with one pattern for each line, in which a space stands for any number.
func (r result) expect(t *testing.T, code int, lines ...string) {
	t.Helper()
	pattern := "^" + strings.ReplaceAll(strings.Join(lines, "\n"), " ", " +") + "\n$"
	if r.code != code || r.stderr != "" || !regexp.MustCompile(pattern).MatchString(r.stdout) {
		t.Errorf("got code %d and\n%s%s\nwant %d and\n%s", r.code, r.stdout, r.stderr, code, strings.Join(lines, "\n"))
	}
}

func (r result) fails(t *testing.T, want string) {
	t.Helper()
	if r.code != 2 || r.stdout != "" || !strings.Contains(r.stderr, want) || strings.Count(r.stderr, "\n") != 1 {
		t.Errorf("got %+v, want code 2 and one line with %q", r, want)
	}
}

func testRealExporters(t *testing.T, c *cluster) {
	c.Apply(t, lab.App("web", 2)...)
	proxy := c.StartProxy(t, lab.ProxyOptions{Backend: lab.NFTables})
	e := c.StartExporter(t, lab.ExporterOptions{Addr: address(19249), Flags: []string{"--web.status-allow-remote"}})
	e.Await(t, lab.Healthy, lab.Healthy)
	sidecar := exporterPod(lab.NodeName, 0)
	sidecar.Annotations = nil
	sidecar.Spec.Containers = slices.Insert(sidecar.Spec.Containers, 0,
		corev1.Container{Name: "kube-proxy", Image: "registry.example:5000/kube-proxy:v1.34.3"})
	must(t, c.addPod(sidecar))
	c.plugin(t, "status", "node/"+lab.NodeName).expect(t, 0,
		"NODE IPV4 IPV6 REASONS BLOCKED LAG BACKEND KUBE-PROXY KERNEL NOTE",
		"node-1 healthy healthy - - - nftables 1.34.3 - -")

	proxy.FailWrites(t, inet.IPv6)
	c.Apply(t, lab.App("web", 3)...)
	e.AwaitFault(t, inet.IPv6, "missing_endpoint")
	c.plugin(t, "status", lab.NodeName, "--no-headers", "-o", "wide").expect(t, 1,
		`node-1 healthy stale IPv6:missing_endpoint - IPv6:\w+ nftables 1.34.3 - zone-a kube-system/exporter-node-1 -`)

	c.Sysctl(t, "net/ipv4/ip_forward", "0")
	lab.Eventually(t, func() error {
		if r := c.plugin(t, "status", lab.NodeName); !strings.HasSuffix(r.stdout, "warnings IPv4:forwarding_off\n") {
			return fmt.Errorf("got %+v", r)
		}
		return nil
	})
	for service, want := range map[string]string{
		"default/web":   `"known":true,"findings":\[{"ip_family":"IPv6","kind":"wrong".*{"ip_family":"IPv4","kind":"blocked".*ip_forward`,
		"default/other": `"known":false,"findings":\[\]`,
		"web":           "not a Service name",
	} {
		lab.Eventually(t, func() error {
			if _, body := e.Get(t, "/status?service="+service); !regexp.MustCompile(want).MatchString(body) {
				return fmt.Errorf("%s gives %s", service, body)
			}
			return nil
		})
	}
	c.Sysctl(t, "net/ipv4/ip_forward", "1")

	var got struct {
		Nodes []struct {
			lab.Health
			Node  string  `json:"node"`
			Error *string `json:"error"`
		} `json:"nodes"`
	}
	r := c.plugin(t, "status", lab.NodeName, "-o", "json")
	must(t, json.Unmarshal([]byte(r.stdout), &got))
	if n := got.Nodes[0]; r.code != 1 || n.Node != lab.NodeName || n.Healthy || n.Error == nil || *n.Error != "" ||
		n.Is(lab.Healthy, lab.Stale) != nil || len(n.Family(inet.IPv6).Evidence) == 0 {
		t.Errorf("got %+v", r)
	}

	// Another port, with TLS and a certificate that no client knows.
	cert, key := lab.Certificate(t)
	web := c.WriteFile(t, "web.yml", fmt.Sprintf("tls_server_config: {cert: %q, key: %q}", cert, key))
	c.Start(t, lab.ExporterBinary(t), "--web.listen-address="+address(20443), "--web.config.file="+web,
		"--node-name="+lab.NodeName, "--health.stale-after=3s", "--kubeconfig="+e.Kubeconfig)
	secure := exporterPod("secure", 20443)
	secure.Annotations["proxyhealth-exporter/scheme"] = "https"
	must(t, c.addNode(node("secure", "6.1")))
	must(t, c.addPod(secure))
	lab.Eventually(t, func() error {
		if r := c.plugin(t, "status", "secure"); r.code != 1 {
			return fmt.Errorf("got %+v", r)
		}
		return nil
	})
}

func testFleet(t *testing.T, c *cluster) {
	c.simulate(t, 20002, answers(http.StatusServiceUnavailable, staleNode))
	c.simulate(t, 20003, hangs)
	for name, port := range map[string]int{
		"good-1": 20001, "good-2": 20001, "stale-1": 20002, "stale-2": 20002, "hung": 20003, "closed": 20004,
		"crashing": 20001, "tenant": 20001, "windows": 0, "bare": 0,
	} {
		n, pod := node(name, "6.1"), exporterPod(name, port)
		n.Labels["pool"] = "fleet"
		switch name {
		case "stale-1", "stale-2":
			n.Status.NodeInfo.KernelVersion = "6.8"
		case "good-1": // in the middle of a rollout
			next := exporterPod(name, 20004)
			next.Name, next.Status.Phase = "a-next", corev1.PodPending
			must(t, c.addPod(next))
		case "good-2":
			pod.Namespace = metav1.NamespacePublic
		case "crashing":
			pod.Status.ContainerStatuses = []corev1.ContainerStatus{{
				Name: "proxyhealth-exporter", State: corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: "CrashLoopBackOff"}},
			}}
		case "tenant":
			pod.Spec.HostNetwork = false
		case "windows":
			n.Labels[corev1.LabelOSStable] = "windows"
		}
		must(t, c.addNode(n))
		if port != 0 {
			must(t, c.addPod(pod))
		}
	}
	c.plugin(t, "status", "-l", "pool=fleet", "--request-timeout=4s").expect(t, 1,
		"NODE .*",
		"stale-1 healthy stale IPv6:stale_endpoint - IPv6:14m nftables 1.33.4 6.8 -",
		"stale-2 .*",
		"bare - - - - - - - 6.1 no exporter runs on this node",
		"closed - .*connection refused",
		"crashing - .* is not running: CrashLoopBackOff",
		"hung - .* no answer within 4s",
		"tenant - .* no exporter runs on this node",
		"good-1 healthy healthy .*",
		"good-2 healthy healthy .*",
		"",
		"9 nodes: 2 stale, 5 without an answer, 2 healthy.",
		"",
		"What the 2 failing nodes have in common:",
		" family IPv6 stale 2 of 2, and 0 of 2 healthy",
		" reason stale_endpoint 2 of 2, and 0 of 2 healthy",
		" kube-proxy 1.33.4 2 of 2, and 0 of 2 healthy",
		" kernel 6.8 2 of 2, and 0 of 2 healthy")
	c.plugin(t, "status", "--no-headers", "good-1", "good-2").expect(t, 0, "good-1 .*", "good-2 .*")
	c.plugin(t, "status", "--no-headers", "good-2", "-n", "kube-system").expect(t, 2, "good-2 .* no exporter .*")
	c.plugin(t, "status", "--no-headers", "good-1", "typo", "windows").expect(t, 2,
		"typo .* the cluster has no node of this name", "windows .* not a Linux node", "good-1 .*")
	c.plugin(t, "preflight", "bare", "tenant", "crashing", "good-1").expect(t, 2, // which has no kubelet
		"0 nodes are ready for nftables mode; 4 gave no answer.",
		"", `No answer: 2 nodes \(bare, tenant\)`, " no exporter runs on this node",
		"", `No answer: 1 node \(good-1\)`, " create pods/exec: .*",
		"", `No answer: 1 node \(crashing\)`, " .*CrashLoopBackOff")
	c.plugin(t, "explain", "crashing").fails(t, "CrashLoopBackOff")
}

func testOddAnswers(t *testing.T, c *cluster) {
	const text = `\u001b[2J\u009b\u202e\t\nforged`
	family := `{"state":"` + text + `","backend":"` + text + `","reasons":["` + text + `"],"message":"` + text + `"}`
	for i, tc := range []struct {
		handler http.HandlerFunc
		want    string
	}{
		{answers(200, `{"healthy":true}`), "unexpected answer, HTTP 200"},
		{answers(200, "\x1b]0;title\a\xff<html>"), "unexpected answer, HTTP 200"},
		{answers(200, healthyNode+strings.Repeat(" ", 1<<20)), "larger than"},
		{answers(401, "Unauthorized"), "wants a valid password"},
		{answers(200, `{"healthy":true,"families":{"IPv4":`+family+`,"IPv6":`+family+`}}`), "forged"},
		{answers(200, strings.ReplaceAll(healthyNode, `"state":"healthy"`, "\"state\":\"\u009b\u202e\"")), "fine"},
		{func(w http.ResponseWriter, r *http.Request) {
			http.Redirect(w, r, "http://"+address(20001)+"/healthz", http.StatusFound)
		}, "redirect|HTTP 302"},
	} {
		name := fmt.Sprint("odd-", i)
		c.simulate(t, 20100+i, tc.handler)
		must(t, c.addNode(node(name, "6.1\x1b[31m\n")))
		must(t, c.addPod(exporterPod(name, 20100+i)))
		table, asJSON := c.plugin(t, "status", name, "--no-headers"), c.plugin(t, "status", name, "-o", "json")
		table.expect(t, 2, name+" .*("+tc.want+").*")
		raw := strings.ContainsFunc(table.stdout+asJSON.stdout, func(r rune) bool { return r != '\n' && !unicode.IsPrint(r) })
		if raw || !json.Valid([]byte(asJSON.stdout)) || !strings.Contains(asJSON.stdout, `"healthy": false`) {
			t.Errorf("%s: got %q and %q", name, table.stdout, asJSON.stdout)
		}
	}
}

// The user is given each right once the plugin has named it, and no other.
func testRights(t *testing.T, c *cluster) {
	for _, name := range []string{"open", "locked"} {
		pod := exporterPod(name, 20001)
		if name == "locked" {
			pod.Annotations["proxyhealth-exporter/auth-secret"] = "login"
		}
		must(t, c.addNode(node(name, "6.1")))
		must(t, c.addPod(pod))
	}
	grants := 0
	grant := func(scope, verb, resource string) {
		grants++
		meta, api := metav1.ObjectMeta{Name: fmt.Sprint("sre-", grants)}, "/apis/rbac.authorization.k8s.io/v1/"
		must(t, c.Request(http.MethodPost, api+"clusterroles", rbacv1.ClusterRole{ObjectMeta: meta, Rules: []rbacv1.PolicyRule{
			{APIGroups: []string{""}, Verbs: []string{verb}, Resources: []string{resource}},
		}}, nil))
		must(t, c.Request(http.MethodPost, api+scope+"rolebindings", rbacv1.RoleBinding{
			ObjectMeta: meta, RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: meta.Name},
			Subjects: []rbacv1.Subject{{Kind: "User", Name: "sre"}},
		}, nil))
	}
	says := func(want string, args ...string) {
		t.Helper()
		lab.Eventually(t, func() error { // a new binding takes a moment
			if r := c.plugin(t, append(args, "--as=sre")...); r.stderr != want || (r.code == 0) != (want == "") {
				return fmt.Errorf("%v gave %+v, want %q", args, r, want)
			}
			return nil
		})
	}
	const lack, here, namespaced = "error: you lack the right to ", " in namespace kube-system\n", "namespaces/kube-system/"
	says(lack+"list pods"+here, "status", "open")
	grant(namespaced, "list", "pods")
	says(lack+"list nodes\n", "status", "open")
	grant("cluster", "list", "nodes")
	says(lack+"get pods/proxy"+here, "status", "open")
	grant(namespaced, "get", "pods/proxy")
	says("", "status", "open")
	says(lack+"get secrets/login"+here, "status", "locked")
	says(lack+"create pods/portforward"+here, "explain", "open")
	says(lack+"create pods/portforward"+here, "status", "open", "--service", "shop/cart")
	says(lack+"get pods in namespace shop\n", "trace", "--from-pod", "shop/web-1", "--to", "shop/cart")
	says(lack+"create pods/exec"+here, "trace", "open", "--to", "shop/cart")
	says(lack+"create pods/exec"+here, "preflight", "open", "locked")

	dir := t.TempDir()
	says(lack+"create pods/exec"+here, "snapshot", "open", "--file", filepath.Join(dir, "snapshot.tgz"))
	if left, _ := os.ReadDir(dir); len(left) > 0 {
		t.Errorf("a failed snapshot left %v", left)
	}
}

func testBadInput(t *testing.T, c *cluster) {
	for args, want := range map[string]string{
		"status -o yaml":                           "must be one of text, json, wide",
		"status -l a=(":                            "--selector",
		"status -l pool=none":                      "no Linux node matches",
		"status --token=wrong":                     "Unauthorized",
		"status --context=absent":                  `context "absent" does not exist`,
		"explain":                                  "give one node",
		"explain a b":                              "give one node",
		"explain nowhere":                          `no exporter runs on a node named "nowhere"`,
		"trace a":                                  `"to" not set`,
		"trace --to=a/b":                           "give one node",
		"trace a --from-pod=a/b --to=a/b":          "takes no NODE",
		"trace --from-pod=web-1 --to=a/b":          "NAMESPACE/NAME",
		"trace --from-pod=default/absent --to=a/b": `"absent" not found`,
		"status --service=cart":                    "NAMESPACE/NAME",
		"snapshot a":                               "give --file",
		"preflight --to-mode=ipvs":                 `"ipvs" is not nftables`,
		"preflight --concurrency=0":                "at least 1",
		"stats":                                    "unknown command",
	} {
		c.plugin(t, strings.Fields(args)...).fails(t, want)
	}
}
