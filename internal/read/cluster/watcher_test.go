package cluster

import (
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// TestWatcher shares one API server, which can stream lists. Each subtest has Services of its own.
func TestWatcher(t *testing.T) {
	t.Parallel()
	c := lab.NewStreaming(t)
	together(t, c, map[string]func(*testing.T, *lab.Cluster){
		"changes": testChanges, "formats": testFormats, "expired": testExpired, "throttled": testThrottled,
		"token": testToken, "flapping": testFlapping, "renewal": testRenewal,
		"silent HTTP2": testSilent(true), "silent HTTP1": testSilent(false),
		"confirm behind": testConfirmBehind, "confirm busy": testConfirmBusy, "confirm lost": testConfirmLost,
		"confirm unnamed": testConfirmUnnamed, "confirm refused": testConfirmRefused,
		"confirm paused": testConfirmPaused, "resumes": testResumes, "deaf": testDeaf, "late": testLate,
		"idle": testIdle, "busy": testBusy, "servers": testServers,
	})
}

func testChanges(t *testing.T, c *lab.Cluster) {
	r := newRig(t, c, true).start()
	svc, slice := lab.Service("ch"), lab.Slice("ch", inet.IPv4, 1)
	c.Apply(t, svc)
	r.expect("ch", "ch")

	headless := lab.Service("ch-headless", inet.IPv4)
	headless.Spec.ClusterIP = corev1.ClusterIPNone
	svc.Annotations = map[string]string{"unrelated": "x"}
	c.Apply(t, headless, svc, slice, lab.Slice("ch", inet.IPv4, 1, 2), lab.Slice("ch", inet.IPv4, 1))
	slice.Labels[discoveryv1.LabelServiceName] = "ch2"
	c.Apply(t, slice)
	slice.Labels[corev1.IsHeadlessService] = ""
	c.Apply(t, slice)
	got, _ := r.until("ch", func(got []string, _ View) bool { return len(got) >= 6 })
	same(t, []string{"ch IPv4=1", "ch IPv4=2", "ch IPv4=1", "ch IPv4=1 deleted", "ch2 IPv4=1", "ch2 IPv4=1 deleted"}, got)

	svc.Labels = map[string]string{labelProxyName: "other"}
	c.Apply(t, svc)
	r.expect("ch", "ch deleted")

	c.Kubectl(t, "", "annotate", "node", lab.NodeName, "heartbeat=1")
	c.Apply(t, lab.Node("node-2"))
	c.Kubectl(t, "", "label", "--overwrite", "node", lab.NodeName, corev1.LabelTopologyZone+"=b")
	r.expect("node", "node-1 in b")

	if n := len(r.seen()); n != 3 || r.log() != "" {
		t.Errorf("want three streamed lists and no log, got %v and %q", r.seen(), r.log())
	}
}

func testFormats(t *testing.T, c *lab.Cluster) {
	c.Apply(t, lab.App("fm", 2)...)
	for i, tc := range []struct{ json, stream bool }{{false, true}, {true, true}, {false, false}, {true, false}} {
		r := newRig(t, c, true)
		r.inject(func(w http.ResponseWriter, req *http.Request) bool {
			if tc.json {
				req.Header.Set("Accept", "application/json")
			}
			refuse := !tc.stream && req.URL.Query().Has("sendInitialEvents")
			if refuse {
				w.WriteHeader(http.StatusUnprocessableEntity)
			}
			return refuse
		})
		r.run()
		r.expect("fm", "fm listed", "fm IPv4=2 listed", fmt.Sprintf("fm IPv6=%d listed", 2+i))
		c.Apply(t, lab.Slice("fm", inet.IPv6, []int{1, 2, 3, 4, 5, 6}[:3+i]...))
		v := r.expect("fm", fmt.Sprint("fm IPv6=", 3+i))
		fromCache := slices.ContainsFunc(r.seen(), func(q request) bool { return q.Get("resourceVersion") == "0" })
		if v.Status.Errors > 0 || fromCache == tc.stream {
			t.Errorf("%+v: status %+v, requests %v", tc, v.Status, r.seen())
		}
	}
}

func testExpired(t *testing.T, c *lab.Cluster) {
	app := lab.App("ex", 1)
	c.Apply(t, append(app, lab.App("ex-idle", 1)...)...)
	r := newRig(t, c, true).start()
	r.relay.Refuse()
	r.until("", behind)
	c.Delete(t, lab.Slice("ex", inet.IPv4))
	c.Apply(t, lab.Slice("ex", inet.IPv6, 1, 2))
	r.inject(func(w http.ResponseWriter, req *http.Request) bool {
		resumes := !req.URL.Query().Has("sendInitialEvents")
		if resumes {
			w.Header().Set("Content-Type", "application/json")
			_, _ = io.WriteString(w, `{"type":"ERROR","object":{"apiVersion":"v1","kind":"Status","code":410,"reason":"Expired"}}`)
		}
		return resumes
	})
	r.relay.Resume()
	got, _ := r.until("ex", func(got []string, _ View) bool { return len(got) > 0 })
	same(t, []string{"ex IPv4=1 deleted listed", "ex IPv6=2 listed"}, got)
	r.expect("ex")
}

func pauseWith(code int, seconds string) fault {
	return func(w http.ResponseWriter, _ *http.Request) bool {
		w.Header().Set("Retry-After", seconds)
		w.WriteHeader(code)
		return true
	}
}

func testThrottled(t *testing.T, c *lab.Cluster) {
	for _, code := range []int{429, 500, 503, 504} {
		r := newRig(t, c, true)
		r.inject(pauseWith(code, "2"))
		r.run()
		_, v := r.until("", func(_ []string, v View) bool { return v.Status.Errors > 0 })
		if v.Synced || v.BehindSince.IsZero() || !strings.Contains(v.Status.Err.Error(), strconv.Itoa(code)) {
			t.Errorf("%d: view %+v", code, v)
		}
		r.inject(nil)
		r.until("", current)
		if seen := r.seen(); len(seen) < 4 || seen[3].at.Sub(seen[0].at) < 2*time.Second {
			t.Errorf("%d: want one request for each kind, and no more for two seconds: %v", code, seen)
		}
		if n := strings.Count(r.log(), "level=WARN"); n != 1 {
			t.Errorf("%d: %d warnings", code, n)
		}
	}
}

// A break in the network must not make every node list again.
func testResumes(t *testing.T, c *lab.Cluster) {
	r := newRig(t, c, true).start()
	r.relay.Refuse()
	r.until("", func(_ []string, v View) bool { return v.Status.Errors > 3 })
	c.Apply(t, lab.Service("rs"))
	r.relay.Resume()
	r.expect("rs", "rs")
	if slices.ContainsFunc(r.seen()[3:], request.listsAll) {
		t.Errorf("requests %v", r.seen())
	}
}

func testToken(t *testing.T, c *lab.Cluster) {
	r := newRig(t, c, true).start()
	r.inject(func(_ http.ResponseWriter, req *http.Request) bool {
		if strings.HasSuffix(req.Header.Get("Authorization"), lab.ExporterToken) {
			req.Header.Set("Authorization", "Bearer expired")
		}
		return false
	})
	r.cut()
	r.until("", func(_ []string, v View) bool { return strings.Contains(fmt.Sprint(v.Status.Err), "401 Unauthorized") })
	c.Apply(t, lab.Service("tk"))
	write(t, r.tokenFile, lab.ProxyToken)
	r.expect("tk", "tk") // well before the token's cache would lapse, and without a list
}

func testSilent(http2 bool) func(*testing.T, *lab.Cluster) {
	return func(t *testing.T, c *lab.Cluster) {
		name := fmt.Sprint("si-", http2)
		r := newRig(t, c, http2)
		// A busy machine can hold up a ping for longer than the rig's stale-after allows.
		const staleAfter = 20 * time.Second
		timing := newTiming(staleAfter)
		r.timing.unpinged = timing.unpinged
		r.pingAfter(timing.ping)
		r.allowStalls()
		r.start()
		r.stays(r.timing.unpinged+time.Second, current)
		r.relay.Silence()
		silenced := time.Now()
		_, v := r.until("", behind)
		const slack = 2 * time.Second
		if found, most := time.Since(silenced), staleAfter/2+2*r.timing.settle+slack; found > most {
			t.Errorf("found after %v, want at most %v", found, most)
		}
		// What was sent just before the silence may be read a little after it.
		if early := silenced.Sub(v.BehindSince); early < -2*time.Second || early > staleAfter {
			t.Errorf("behind since %v before the silence", early)
		}
		c.Apply(t, lab.Service(name))
		r.relay.Resume()
		r.expect(name, name)
	}
}

func testFlapping(t *testing.T, c *lab.Cluster) {
	r := newRig(t, c, true).start()
	r.inject(func(http.ResponseWriter, *http.Request) bool { return true }) // 200, and the end
	r.cut()
	_, first := r.until("", func(_ []string, v View) bool { return v.Status.Errors >= 3 })
	began := time.Now()
	r.until("", func(_ []string, v View) bool {
		if v.BehindSince != first.BehindSince || v.Status.Up() {
			t.Fatalf("view %+v, want it behind since %v", v, first.BehindSince)
		}
		return v.Status.Errors >= 12
	})
	if took := time.Since(began); took < time.Second {
		t.Errorf("nine retries in %v", took)
	}
}

func testRenewal(t *testing.T, c *lab.Cluster) {
	r := newRig(t, c, true)
	r.allowStalls()
	r.inject(func(_ http.ResponseWriter, req *http.Request) bool {
		q := req.URL.Query()
		q.Set("timeoutSeconds", "8")
		req.URL.RawQuery = q.Encode()
		return false
	})
	r.start()
	for i := 0; len(r.seen()) < 9; i++ {
		c.Apply(t, lab.Slice("rn", inet.IPv4, make([]int, 1+i%2)...))
		r.until("rn", func(got []string, v View) bool {
			if !current(nil, v) || len(got) > 1 {
				t.Fatalf("changes %q, view %+v", got, v)
			}
			return len(got) == 1
		})
		time.Sleep(100 * time.Millisecond)
	}
	if slices.ContainsFunc(r.seen()[3:], request.listsAll) || r.relay.Connections() > 3 {
		t.Errorf("%d connections for %v", r.relay.Connections(), r.seen())
	}
}

// This server can't stream lists, and the Watcher reaches it with a real kubeconfig.
func TestAPIServerRestart(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	c.Apply(t, lab.App("web", 1)...)
	_, kubeconfig := c.Connect(t, lab.ExporterToken)
	r := newRig(t, c, true)
	cfg, err := LoadConfig(kubeconfig, "")
	r.must(err)
	cfg.Dial = c.DialContext
	r.Watcher, err = New(cfg, r.opts)
	r.must(err)
	r.run()
	r.expect("web", "web listed", "web IPv4=1 listed", "web IPv6=1 listed")

	c.Server.Kill()
	r.until("", func(_ []string, v View) bool { return v.Status.Errors > 3 && v.Synced && behind(nil, v) })
	c.RestartAPI(t)
	r.expect("web")
	c.Apply(t, lab.Slice("web", inet.IPv6, 1, 2))
	r.expect("web", "web IPv6=2")
	r.must(r.Confirm(t.Context(), named("web")))
}
