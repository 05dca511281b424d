/* Most of an agent's resident memory is its own code, since the kernel maps the neighbours of each page that runs.
 * So code that many agents never run lies together, apart from the rest. A function that lands in the wrong part
 * costs only memory. The digits are the lengths that a symbol has before each name. */
SECTIONS {
  .text.apart : {
    /* Kubernetes */
    *(.text.*k8s_openapi* .text.*kube* .text.*json_patch* .text.*tungstenite* .text.*4jiff*
      .text.*jsonpath* .text.*4pest* .text.*regex* .text.*aho_corasick*)
    /* Object stores */
    *(.text.*object_store* .text.*reqwest* .text.*quick_xml* .text.*6chrono* .text.*crc_fast*
      .text.ZSTD* .text.HUF* .text.FSE*)
    /* The configuration file, terminals and backtraces */
    *(.text.*serde_saphyr* .text.*granit_parser* .text.*annotate_snippets* .text.*encoding_rs*
      .text.*indicatif* .text.*clap_complete* .text.*gimli*)
    /* The controller */
    *(.text.*6routed* .text.*9directory* .text.*7cluster8protocol* .text.*7cluster6create* .text.*7Cluster*)
    /* Clients */
    *(.text.*_client* .text.*2h26client* .text.*10hyper_util6client* .text.*5hyper6client*
      .text.*9transport7channel* .text.*3cli6output* .text.*3cli6client*)
    /* Features that a node may not use */
    *(.text.*7standby* .text.*8handover* .text.*10evacuation* .text.*3lvm* .text.*5store* .text.*6backup*)
  }
} INSERT AFTER .text;
