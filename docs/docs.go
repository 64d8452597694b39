// Package docs gives the exporter the part of its manual that /status shows.
package docs

import _ "embed" // for the page

// Reasons has a runbook for each reason, cause and warning, under a heading of the third level with its name.
//
//go:embed reasons.md
var Reasons string
