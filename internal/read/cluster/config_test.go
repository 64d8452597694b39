package cluster

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/lab"
)

func write(t *testing.T, path, content string) string {
	t.Helper()
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestLoadConfig(t *testing.T) {
	dir, account := t.TempDir(), t.TempDir()
	cert, _ := lab.Certificate(t)
	write(t, account+"/ca.crt", string(cert))
	write(t, account+"/token", "secret")
	file := func(name, content string) string { return write(t, filepath.Join(dir, name), content) }
	kubeconfig := func(name, cluster, user string) string {
		return file(name, fmt.Sprintf(`{current-context: c, contexts: [{name: c, context: {cluster: c, user: u}}],
  clusters: [{name: c, cluster: {server: "https://%s.example", %s}}], users: [{name: u, user: {%s}}]}`, name, cluster, user))
	}
	one, two := kubeconfig("one", "", ""), kubeconfig("two", "", "")
	file("junk", "junk")
	file("empty", "")

	for name, tc := range map[string]struct {
		flag, server, env, host, account string
		want, wantErr                    string
	}{
		"nothing":             {want: "no API"},
		"flag first":          {flag: one, env: two, host: "fd00::1", want: "https://one.example"},
		"variable second":     {env: dir + "/absent:" + two, host: "fd00::1", want: "https://two.example"},
		"pod":                 {host: "fd00::1", account: account, want: "https://[fd00::1]:443"},
		"pod, other server":   {host: "fd00::1", account: account, server: "https://api.example", want: "https://api.example"},
		"file, other server":  {flag: one, server: "https://api.example", want: "https://api.example"},
		"server alone":        {server: "http://api.example", want: "http://api.example"},
		"pod without a token": {host: "fd00::1", wantErr: "service account: failed to read token file"},
		"missing file":        {flag: dir + "/absent", wantErr: "absent: no such file"},
		"missing in variable": {env: dir + "/absent", wantErr: "absent: no such file"},
		"directory":           {flag: dir, wantErr: "is a directory"},
		"not YAML":            {flag: file("broken", "a: [\nb"), wantErr: "yaml: line"},
		"empty":               {flag: dir + "/empty", wantErr: "defines no cluster"},
		"no context":          {flag: file("noctx", `clusters: [{name: c, cluster: {server: x}}]`), wantErr: "no current-context"},
		"missing CA":          {flag: kubeconfig("a", "certificate-authority: gone.crt", ""), wantErr: "gone.crt"},
		"bad CA":              {flag: kubeconfig("b", "certificate-authority: junk", ""), wantErr: "root certificates"},
		"bad client key":      {flag: kubeconfig("c", "", "client-certificate: junk, client-key: junk"), wantErr: "certificate"},
		"missing token":       {flag: kubeconfig("d", "", "tokenFile: gone.token"), wantErr: "gone.token"},
		"empty token":         {flag: kubeconfig("e", "", "tokenFile: empty"), wantErr: "empty token"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Setenv("KUBECONFIG", tc.env)
			t.Setenv("KUBERNETES_SERVICE_HOST", tc.host)
			t.Setenv("KUBERNETES_SERVICE_PORT", "443")
			if tc.account == "" {
				tc.account = dir + "/absent"
			}
			cfg, err := loadConfig(tc.flag, tc.server, tc.account)
			if tc.wantErr != "" {
				if err == nil || !strings.Contains(err.Error(), tc.wantErr) || strings.Contains(err.Error(), "\n") {
					t.Fatalf("got error %q, want one line with %q", err, tc.wantErr)
				}
				return
			}
			got := "no API"
			if cfg != nil {
				got = cfg.Host
			}
			if err != nil || got != tc.want {
				t.Errorf("got %s (%v), want %s", got, err, tc.want)
			}
		})
	}
}
