package cluster

import (
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clienttransport "k8s.io/client-go/transport"
	"k8s.io/klog/v2"
)

const serviceAccountDir = "/var/run/secrets/kubernetes.io/serviceaccount"

// muteKlog keeps client-go from writing to stderr in a format of its own.
// What matters also comes back as an error.
var muteKlog = sync.OnceFunc(func() { klog.SetSlogLogger(slog.New(slog.DiscardHandler)) })

// LoadConfig finds the API server and credentials in kubeconfig, else in
// $KUBECONFIG, else in the pod's service account. It returns nil when there is
// no API to use. A non-empty apiServer replaces the address. Every file that
// the result names has been read once, so that a mistake shows at start-up.
func LoadConfig(kubeconfig, apiServer string) (*rest.Config, error) {
	return loadConfig(kubeconfig, apiServer, serviceAccountDir)
}

func loadConfig(kubeconfig, apiServer, accountDir string) (*rest.Config, error) {
	muteKlog()
	var (
		cfg    *rest.Config
		err    error
		origin string
	)
	env := os.Getenv("KUBECONFIG")
	host, port := os.Getenv("KUBERNETES_SERVICE_HOST"), os.Getenv("KUBERNETES_SERVICE_PORT")
	switch {
	case kubeconfig != "":
		origin = "kubeconfig " + kubeconfig
		cfg, err = fromFiles([]string{kubeconfig}, apiServer)
	case env != "":
		origin = "KUBECONFIG " + env
		cfg, err = fromFiles(filepath.SplitList(env), apiServer)
	case host != "" && port != "", apiServer != "" && exists(accountDir):
		origin = "the pod's service account"
		if apiServer == "" {
			apiServer = "https://" + net.JoinHostPort(host, port)
		}
		cfg = &rest.Config{Host: apiServer, BearerTokenFile: filepath.Join(accountDir, "token")}
		cfg.CAFile = filepath.Join(accountDir, "ca.crt")
	case apiServer != "":
		origin = "API server " + apiServer
		cfg = &rest.Config{Host: apiServer}
	default:
		return nil, nil
	}
	if err == nil {
		err = verify(cfg)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %s", origin, oneLine(err.Error()))
	}
	return cfg, nil
}

func fromFiles(paths []string, apiServer string) (*rest.Config, error) {
	// As for kubectl, a list may name files that are missing, but not only those.
	if !slices.ContainsFunc(paths, exists) {
		_, err := os.Stat(paths[0])
		return nil, errors.Unwrap(err)
	}
	raw, err := (&clientcmd.ClientConfigLoadingRules{Precedence: paths}).Load()
	if err != nil {
		return nil, err
	}
	if len(raw.Clusters) == 0 {
		return nil, errors.New("it defines no cluster")
	}
	if raw.CurrentContext == "" {
		return nil, errors.New("it sets no current-context")
	}
	var overrides clientcmd.ConfigOverrides
	overrides.ClusterInfo.Server = apiServer
	cfg, err := clientcmd.NewNonInteractiveClientConfig(*raw, "", &overrides, nil).ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return nil, fmt.Errorf("context %q names no cluster with a server", raw.CurrentContext)
	}
	return cfg, err
}

func verify(cfg *rest.Config) error {
	if cfg.BearerTokenFile != "" {
		if _, err := clienttransport.NewCachedFileTokenSource(cfg.BearerTokenFile).Token(); err != nil {
			return err
		}
	}
	c, err := newClient(cfg, timing{})
	if err != nil || cfg.CertFile == "" {
		return err
	}
	// A certificate in a file is otherwise first read at the handshake.
	if t := c.pool.Load().TLSClientConfig; t != nil && t.GetClientCertificate != nil {
		if _, err := t.GetClientCertificate(&tls.CertificateRequestInfo{}); err != nil {
			return fmt.Errorf("client certificate %s: %w", cfg.CertFile, err)
		}
	}
	return nil
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func oneLine(s string) string { return strings.Join(strings.Fields(s), " ") }
